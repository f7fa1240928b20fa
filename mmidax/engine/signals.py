"""Holding back Ctrl-C and a scheduler's SIGTERM until the work so far is saved."""

import logging
import signal
import threading
from types import FrameType
from typing import Any

logger = logging.getLogger(__name__)


class HeldSignals:
    """Notes the first stop signal instead of acting on it. A second one acts at once."""

    def __init__(self) -> None:
        self.received = 0
        """The number of the signal being held, or 0."""
        self._handlers: dict[signal.Signals, Any] = {}

    def hold(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python hands signals to the main thread only.
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Put the earlier handlers back, and hand them the held signal if there is one."""
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self.received = self.received, 0
        if number:
            signal.raise_signal(number)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        repeated, self.received = self.received, number
        if repeated:
            self.release()
        else:
            logger.warning("Stopping after the next checkpoint. Interrupt again to stop now.")
