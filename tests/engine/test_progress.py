import io
import logging
import sys
from types import SimpleNamespace

import jax

from mmidax.engine import Progress, progress, timing_stages


def run_stage(monkeypatch):
    """Twenty steps of a second each."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    with Progress() as bar:
        bar.stage("Pruning [/a]", 20)
        bar.show(types=12, consensus=0.91234)
        for second in range(1, 21):
            clock.monotonic = lambda now=second: now
            bar.advance(1)


def test_log_lines_are_few_and_give_the_time_left(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mmidax")
    run_stage(monkeypatch)
    assert caplog.messages == [
        "Pruning [/a]",
        "Pruning [/a]: step 10 of 20, types 12, consensus 0.912, 0:00:10 left",
        "Pruning [/a]: step 20 of 20, types 12, consensus 0.912",
    ]


def test_other_processes_are_silent(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mmidax")
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    run_stage(monkeypatch)
    assert caplog.messages == []


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    run_stage(monkeypatch)
    for text in ("Pruning [/a]", "100%", "types 12, consensus 0.912"):
        assert text in terminal.getvalue()


def test_stages_are_timed_by_name_and_added_up(monkeypatch):
    with timing_stages() as seconds:
        run_stage(monkeypatch)
        run_stage(monkeypatch)
        with Progress() as bar:
            bar.stage("First")
            progress.time.monotonic = lambda: 23
            bar.stage("Second")
            progress.time.monotonic = lambda: 27
    run_stage(monkeypatch)
    assert seconds == {"Pruning [/a]": 40, "First": 3, "Second": 4}
