"""Ctrl-C and a scheduler's SIGTERM: stopping cleanly, and not before the work is saved."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

logger = logging.getLogger(__name__)


class Stopped(BaseException):
    """A stop signal ended a command. Its argument is the signal's number."""


@contextmanager
def _handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Give `handler` the stop signals that this process heeds, while the block runs."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other thread gets any.
            for number in (signal.SIGINT, signal.SIGTERM):
                if (earlier := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, earlier)
                    signal.signal(number, lambda number, _: handler(number))
        yield


@contextmanager
def raising_stopped() -> Iterator[None]:
    """Unwind on a stop signal, so that half-written files are removed."""
    received: list[int] = []
    retries: list[threading.Timer] = []

    def stop(number: int) -> None:
        received.append(number)
        raise Stopped(number)

    def try_again(lost: Any) -> None:
        # Python drops an exception that lands in a collector's callback, and JAX installs one.
        if isinstance(lost.exc_value, Stopped):
            retries.append(threading.Timer(0.05, signal.raise_signal, lost.exc_value.args))
            retries[-1].start()
        elif sys.warnoptions:  # Like warnings, the others are for programmers.
            hook(lost)

    with _handling(stop):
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


class HeldSignals:
    """Notes the first stop signal instead of acting on it. A second one acts at once."""

    def __init__(self) -> None:
        self.received = 0
        """The number of the signal being held, or 0."""
        self._holding = ExitStack()

    def hold(self) -> None:
        self._holding.enter_context(_handling(self._note))

    def release(self) -> None:
        """Put the earlier handlers back, and hand them the held signal if there is one."""
        self._holding.close()
        number, self.received = self.received, 0
        if number:
            signal.raise_signal(number)

    def _note(self, number: int) -> None:
        repeated, self.received = self.received, number
        if repeated:
            self.release()
        else:
            logger.warning("Stopping after the next checkpoint. Interrupt again to stop now.")
