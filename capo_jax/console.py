"""What a person sees: logs and progress on standard error, tables on standard output."""

import contextlib
import contextvars
import datetime
import functools
import json
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

log = logging.getLogger("capo_jax")

_SECONDS_BETWEEN_LINES = 30
_NAMES_SHOWN = 12

_in_bar = contextvars.ContextVar("in_bar", default=False)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up on each call: a live progress bar swaps sys.stderr to keep lines above itself.
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def show_logs() -> None:
    log.handlers = [_Handler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def plain(text: str) -> str:
    """With its control characters spelt out, so that a terminal does not obey them."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def compact(count: float) -> str:
    """1.7B for 1,711,376,384."""
    for power, suffix in (15, None), (12, "T"), (9, "B"), (6, "M"), (3, "k"):
        if count >= 10**power:
            return f"{count / 10**power:.3g}{suffix}" if suffix else f"{count:.2g}"
    return f"{count:g}"


def listed(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


@contextlib.contextmanager
def progress_bar(title: str | None, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. A log file gets a line now and then, not a bar.

    A bar that is opened inside another shows nothing.
    """
    if title is None or _in_bar.get():
        yield lambda: None
        return
    outside = _in_bar.set(True)
    try:
        yield from _bar(title, total, done)
    finally:
        _in_bar.reset(outside)


def without_bars() -> None:
    """For a thread that works beside the one whose progress is shown."""
    _in_bar.set(True)


def _bar(title: str, total: int, done: int) -> Iterator[Callable[[], None]]:
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich import console, progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda: bar.advance(task)
        return

    first, start = done, time.monotonic()
    shown = start

    def advance() -> None:
        nonlocal done, shown
        done, now = done + 1, time.monotonic()
        if now - shown >= _SECONDS_BETWEEN_LINES:
            shown = now
            left = round((now - start) / (done - first) * (total - done))
            log.info("%s: %d/%d, %s left", title, done, total, datetime.timedelta(seconds=left))

    log.info("%s: %d/%d", title, done, total)
    yield advance


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """Prints cells as plain text, never as markup, and never shortened to fit the terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=10_000).print(table)


def print_json(value: Any) -> None:
    """With null for a number that is not finite, which JSON cannot hold."""

    def finite(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: finite(each) for key, each in part.items()}
        if isinstance(part, list):
            return list(map(finite, part))
        return None if isinstance(part, float) and not math.isfinite(part) else part

    print(json.dumps(finite(value), indent=2))
