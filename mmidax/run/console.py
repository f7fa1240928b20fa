"""Log lines on stderr, and the clock of the command. Quick to import."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

command_began: ContextVar[float] = ContextVar("command_began")
"""`time.monotonic()` when the command began, which is before its slow imports."""

logger = logging.getLogger("mmidax")


def _is_shown(record: logging.LogRecord) -> bool:
    if record.name.startswith(("jax._src.xla_bridge", "jax_plugins")):
        return record.levelno >= logging.WARNING
    return record.name.partition(".")[0] == logger.name


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # The progress bar swaps sys.stderr to keep lines above itself, so look it up each time.
        print(prefix + self.format(record), file=sys.stderr, flush=True)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Show this package's log, and of the libraries' only JAX's reasons for not using a device."""
    handler, level = _Stderr(), logger.level
    handler.addFilter(_is_shown)
    # On the root, because Orbax's logging gives a bare root a lasting handler of its own.
    logging.root.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logging.root.removeHandler(handler)


@contextmanager
def quiet() -> Iterator[None]:
    """Leave the talking to another process."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
