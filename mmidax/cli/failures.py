"""Turn a failure that the user can act on into one message and an exit status."""

import os
import sys
import traceback

from mmidax.errors import MmidaxError, StoppedTogether
from mmidax.signals import Stopped


def explain(error: BaseException) -> int:
    """Print the message and give the exit status. A fault in the program keeps its traceback."""
    status = 128 + error.args[0] if isinstance(error, Stopped) else 1
    if isinstance(error, StoppedTogether):
        if sys.modules["jax"].process_index() == 0:
            print(_message(error), file=sys.stderr)
        return status
    print(_message(error), file=sys.stderr, flush=True)
    if (distributed := sys.modules.get("jax.distributed")) and distributed.is_initialized():
        # An orderly exit waits for the other processes, which are waiting for this one.
        os._exit(status)
    return status


def _message(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return "Stopped. Finished work is kept. To continue a fit, run it again with --resume."
    if isinstance(error, MmidaxError):
        return f"Error: {error}"
    if isinstance(error, OSError):
        return (
            f"Error: {error}. Check the path and its permissions, and that the disk has room. "
            "To continue a fit, run it again with --resume."
        )
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        detail = str(error).partition("\n")[0] or type(error).__name__
        return (
            f"Error: Out of memory ({detail}). Lower --batch-size, --n-genes or the setting "
            "training.sample_size, or use a larger machine."
        )
    return "".join(traceback.format_exception(error)).rstrip()
