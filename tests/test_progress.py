"""What a person sees of work that is under way. The clock is the test's own."""

import io
import logging
import types

import pytest

from capo_jax import console, progress


@pytest.fixture
def clock(monkeypatch, caplog):
    now = types.SimpleNamespace(seconds=1000.0)
    for module in progress, console:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(console._Handler, "last_line", 0.0)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 3600)
    caplog.set_level(logging.INFO, "capo_jax")
    return now


def test_the_time_left_is_not_skewed_by_the_first_steps_compile(clock):
    task = progress.Task("sft", 12)
    for seconds in 60, 2, 2:
        clock.seconds += seconds
        task.advance(2468, loss=1.5)
    assert str(task) == "sft: 3/12, loss 1.500, 1,234 tokens/s, 0:00:18 left"


def test_a_log_gets_a_line_when_it_has_been_quiet_and_one_at_the_end(clock, capsys):
    console.show_logs()
    with progress.showing(progress.Sweep("All cells", 1, 0.25)), progress.progress_bar("sft", 30, 10) as advance:
        for _ in range(20):
            clock.seconds += 1
            with progress.progress_bar("dev", 1) as inner:
                inner()
            advance(loss=2)
            progress._display.tick(1000)
    assert capsys.readouterr().err.splitlines() == [
        "All cells: 25% | sft: 18/30, loss 2.000, 0:00:12 left",
        "All cells: 25% | sft: 26/30, loss 2.000, 0:00:04 left",
        "sft: 30/30, loss 2.000, in 0:00:20, resumed at 10",
    ]


def test_work_with_no_bar_is_not_silent(clock, caplog):
    clock.seconds += 9
    progress._display.tick(1000)
    assert caplog.messages == ["Still working, after 0:00:09"]


def test_a_terminal_gets_a_bar_for_the_sweep_and_one_for_the_group_and_no_lines(clock, caplog, monkeypatch):
    screen = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with progress.showing(progress.Sweep("All cells", 1, 0.5)), progress.progress_bar("[b]\x1b[5m", 4) as advance:
        advance(loss=1.25)
        clock.seconds += 60
        progress._display.tick(1000)
    sweep, group = screen.getvalue().split("All cells")[1].split("\n")[:2]
    assert "50%" in sweep and "1/4" in group and "loss 1.250" in group
    assert r"[b]\x1b[5m" in group and not caplog.messages
