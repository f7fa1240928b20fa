"""Turn a failure that the user can act on into one message and an exit status."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from mmidax.errors import MmidaxError, StoppedTogether


class Stopped(BaseException):
    """Ctrl-C, or SIGTERM from a scheduler. Its argument is the signal's number."""


@contextmanager
def signals_raising() -> Iterator[None]:
    """Unwind on a stop signal, so that half-written files are removed."""
    received: list[int] = []
    retries: list[threading.Timer] = []

    def stop(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        raise Stopped(number)

    def try_again(lost: Any) -> None:
        # Python drops an exception that lands in a collector's callback, and JAX installs one.
        if isinstance(lost.exc_value, Stopped):
            retries.append(threading.Timer(0.05, signal.raise_signal, lost.exc_value.args))
            retries[-1].start()
        elif sys.warnoptions:  # Like warnings, the others are for programmers.
            hook(lost)

    heeded = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, stop) for number in heeded}
    hook, sys.unraisablehook = sys.unraisablehook, try_again
    try:
        yield
    except Exception as error:
        if received:  # An extension that is stopped while it loads raises an ImportError.
            raise Stopped(received[0]) from error
        raise
    finally:
        sys.unraisablehook = hook
        for retry in retries:
            retry.cancel()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def explain(error: BaseException) -> int:
    """Print the message and give the exit status. A fault in the program keeps its traceback."""
    status = 128 + error.args[0] if isinstance(error, Stopped) else 1
    if isinstance(error, StoppedTogether):
        if sys.modules["jax"].process_index() == 0:
            print(_message(error), file=sys.stderr)
        return status
    print(_message(error), file=sys.stderr, flush=True)
    if _is_distributed():
        # An orderly exit waits for the other processes, which are waiting for this one.
        os._exit(status)
    return status


def _message(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return "Stopped. Finished work is kept, and a fit goes on with --resume."
    if isinstance(error, MmidaxError):
        return f"Error: {error}"
    if isinstance(error, OSError):
        return (
            f"Error: {error}. Check the path and its permissions, and that the disk has room. "
            "A fit goes on with --resume."
        )
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        detail = str(error).partition("\n")[0] or type(error).__name__
        return (
            f"Error: Out of memory ({detail}). Lower --batch-size, --n-genes or the setting "
            "training.sample_size, or use a larger machine."
        )
    return "".join(traceback.format_exception(error)).rstrip()


def _is_distributed() -> bool:
    distributed = sys.modules.get("jax.distributed")
    return distributed is not None and distributed.is_initialized()
