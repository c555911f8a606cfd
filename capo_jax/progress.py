"""Progress, on standard error: bars in a terminal or a notebook, and a line now and then in a log file."""

import contextlib
import contextvars
import dataclasses
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from capo_jax import console
from capo_jax.console import duration, log

QUIET_SECONDS = 8.0  # The longest that a log goes without a line.

_FIGURES = {"loss": "loss {:.3f}", "dev_nll": "dev NLL {:.3f}", "tokens_per_second": "{:,.0f} tokens/s"}
_TICK_SECONDS = 0.5
_is_hidden = contextvars.ContextVar("is_hidden", default=False)


@dataclasses.dataclass(eq=False)
class Task:
    """One with no `total` only says what is going on. `end` is its expected time, by `time.monotonic`."""

    title: str
    total: int = 0
    done: float = 0
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    end: float | None = None
    _first: tuple[float, float] | None = None
    _tokens: float = 0

    def advance(self, tokens: float = 0, **figures: float) -> None:
        """The first step waits for the compiler, so the pace is taken from those after it."""
        self.done, self.figures, now = self.done + 1, self.figures | figures, time.monotonic()
        if not self._first:
            self._first = now, self.done
        elif seconds := now - self._first[0]:
            self.end = now + seconds / (self.done - self._first[1]) * (self.total - self.done)
            self._tokens += tokens
            self.figures |= {"tokens_per_second": self._tokens / seconds} if self._tokens else {}

    @property
    def seconds_left(self) -> float | None:
        return None if self.end is None else max(self.end - time.monotonic(), 0)

    @property
    def details(self) -> list[str]:
        shown = [form.format(self.figures[name]) for name, form in _FIGURES.items() if name in self.figures]
        return shown + ([f"{duration(left)} left"] if (left := self.seconds_left) else [])

    @property
    def count(self) -> str:
        return f"{self.done}/{self.total}" if self.total else ""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.title, ", ".join(filter(None, [self.count, *self.details]))]))


class Sweep(Task):
    @property
    def count(self) -> str:
        return f"{self.done / self.total:.0%}"


class _Display:
    """Shows the sweep and the latest other task. A thread keeps it fresh while the work waits for the device."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.listeners: list[Callable[[list[Task]], None]] = []
        self.lock, self.is_watched = threading.Lock(), False
        self.draw: Callable[[Any], None] | None = None

    @property
    def shown(self) -> list[Task]:
        tasks = list(self.tasks)
        return [own for own in tasks if isinstance(own, Sweep) or own is tasks[-1]]

    def tick(self, start: float) -> None:
        with self.lock:
            shown, now = self.shown, time.monotonic()
            for listener in self.listeners:
                listener(shown)
            if self.draw:
                self.draw(_bars(shown))
            elif now - max(console.last_line(), start) >= QUIET_SECONDS:
                log.info("%s", " | ".join(map(str, shown)) or f"Still working, after {duration(now - start)}")


_display = _Display()


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Nothing inside is silent for long."""
    if _display.is_watched:
        yield
        return
    start, has_ended = time.monotonic(), threading.Event()

    def watch() -> None:
        while not has_ended.wait(_TICK_SECONDS):
            _display.tick(start)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    _display.is_watched = True
    try:
        yield
    finally:
        _display.is_watched = False
        has_ended.set()
        thread.join()


@contextlib.contextmanager
def showing(task: Task, listener: Callable[[list[Task]], None] = lambda _: None) -> Iterator[None]:
    """`listener` is told what is shown, from another thread."""
    if _is_hidden.get():
        yield
        return
    with watched(), contextlib.ExitStack() as stack:
        is_first = not _display.tasks
        if is_first and log.isEnabledFor(logging.INFO):
            _display.draw = stack.enter_context(_canvas())
        _display.tasks.append(task)
        _display.listeners.append(listener)
        try:
            yield
        finally:
            with _display.lock:
                _display.tasks.remove(task)
                _display.listeners.remove(listener)
                _display.draw = None if is_first else _display.draw


@contextlib.contextmanager
def progress_bar(title: str | None, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `Task.advance`. A log gets an end line if the task had figures or took long. An inner bar is hidden."""
    task, start = Task(title or "", total, done), time.monotonic()
    if title is None or _is_hidden.get():
        yield task.advance
        return
    with showing(task):
        outside = _is_hidden.set(True)
        try:
            yield task.advance
        finally:
            _is_hidden.reset(outside)
        task.end, seconds = None, time.monotonic() - start
        if not _display.draw and (task.figures or seconds >= QUIET_SECONDS):
            log.info("%s, in %s%s", task, duration(seconds), f", resumed at {done}" * bool(done))


def without_bars() -> None:
    """For a thread that works beside the one whose progress is shown."""
    _is_hidden.set(True)


@contextlib.contextmanager
def _canvas() -> Iterator[Callable[[Any], None] | None]:
    """A function that draws over what it drew before, or None in a log file. The bars go when it closes."""
    from rich.console import Console

    screen = Console(stderr=True)
    if screen.is_jupyter:
        from IPython.display import HTML, display

        place = display(HTML(""), display_id=True)
        try:
            yield place.update
        finally:
            place.update(HTML(""))
    elif sys.stderr.isatty():
        from rich.live import Live

        with Live(console=screen, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            yield lambda bars: live.update(bars, refresh=True)
    else:
        yield None


def _bars(tasks: list[Task]) -> Any:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 1))
    for task in tasks:
        title = Text(console.plain(task.title))
        title.truncate(22, overflow="ellipsis")
        bar = ProgressBar(task.total or None, task.done, width=12)
        table.add_row(title, bar, Text(task.count), Text(", ".join(task.details)))
    return table
