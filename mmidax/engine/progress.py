"""How far a fit has come: a bar on a terminal, occasional log lines anywhere else."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Self

import jax

from mmidax.engine.allocator import release_freed_memory

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0

_stage_seconds: ContextVar[dict[str, float]] = ContextVar("stage_seconds")


@contextmanager
def timing_stages() -> Iterator[dict[str, float]]:
    """The seconds of each stage in the block, by its name. A stage that recurs is added up."""
    seconds: dict[str, float] = {}
    token = _stage_seconds.set(seconds)
    try:
        yield seconds
    finally:
        _stage_seconds.reset(token)


@contextmanager
def timed(stage: str) -> Iterator[None]:
    """Count the block as a stage. `Progress` does so for each of its own."""
    seconds, began = _stage_seconds.get({}), time.monotonic()
    try:
        yield
    finally:
        release_freed_memory()
        seconds[stage] = seconds.get(stage, 0.0) + time.monotonic() - began


class Progress:
    """Shows the stage, figures such as the types left, and the stage's time remaining.

    Only the leading process shows anything.
    """

    def __init__(self) -> None:
        self._bar: Any = None
        self._task: Any = None
        self._figures: dict[str, float] = {}
        self._name = ""
        self._total: int | None = None
        self._done = 0
        self._logged_at = time.monotonic()
        self._first_advance = (self._logged_at, 0)
        self._timer = ExitStack()

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and jax.process_index() == 0:
            self._bar = _terminal_bar()
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.close()
        if self._bar is not None:
            self._bar.stop()
        self._bar = self._task = None

    def stage(self, name: str, total_steps: int | None = None, **figures: float) -> None:
        """Begin a stage, of unknown length if `total_steps` is None."""
        self._timer.close()
        self._timer.enter_context(timed(name))
        self._name, self._total, self._done, self._figures = name, total_steps, 0, figures
        if self._bar is None:
            self._log()
            return
        if self._task is not None:
            self._bar.remove_task(self._task)
        self._task = self._bar.add_task(name, total=total_steps, figures=self._figure_text())

    def advance(self, n: int = 1) -> None:
        """Count `n` more steps of this stage as done."""
        if self._done == 0:  # The pace is taken from here on, which leaves compilation out.
            self._first_advance = (time.monotonic(), n)
        self._done += n
        self._refresh()

    def show(self, **figures: float) -> None:
        """Set figures, such as `types=40`. They stay until they are reset or the stage ends."""
        self._figures |= figures
        self._refresh()

    def _refresh(self) -> None:
        if self._task is not None:
            self._bar.update(self._task, completed=self._done, figures=self._figure_text())
        elif time.monotonic() - self._logged_at >= SECONDS_BETWEEN_LINES:
            self._log()

    def _log(self) -> None:
        self._logged_at = now = time.monotonic()
        (since, done_then), done, total = self._first_advance, self._done, self._total
        steps = f"step {done}" + (f" of {total}" if total else "")
        parts = [steps if done else "", self._figure_text()]
        if total and done_then < done < total:
            pace = (now - since) / (done - done_then)
            parts.append(f"{timedelta(seconds=round(pace * (total - done)))} left")
        if jax.process_index() == 0:
            details = ", ".join(filter(None, parts))
            logger.info("%s", f"{self._name}: {details}" if details else self._name)

    def _figure_text(self) -> str:
        text = ", ".join(f"{name} {round(float(x), 3):g}" for name, x in self._figures.items())
        return text.replace("_", " ")


def _terminal_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[figures]}", markup=False),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),  # Piped output must stay in its pipe.
        transient=True,
    )
