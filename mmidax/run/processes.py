"""Keep the processes of a fit together when one of them is refused."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from mmidax.errors import MmidaxError, StoppedTogether


@contextmanager
def synchronised() -> Iterator[None]:
    """If the block is refused in one process, it is in all. It must not use other processes."""
    if jax.process_count() == 1:
        yield
        return
    refusal = None
    try:
        yield
    except (MmidaxError, OSError) as error:
        refusal = error
    message = ("" if refusal is None else str(refusal) or repr(refusal)).encode()
    lengths = multihost_utils.process_allgather(np.int32(len(message)))
    if lengths.any():
        first = int(np.flatnonzero(lengths)[0])
        padded = np.frombuffer(message.ljust(lengths.max()), np.uint8)
        text = multihost_utils.process_allgather(padded)[first].tobytes().decode().strip()
        raise StoppedTogether(f"In process {first}: {text}" if first else text) from refusal
