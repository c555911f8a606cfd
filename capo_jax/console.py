"""What a person sees: logs on standard error, and tables on standard output."""

import datetime
import functools
import json
import logging
import math
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from typing import Any

log = logging.getLogger("capo_jax")

_NAMES_SHOWN = 12


class _Handler(logging.Handler):
    last_line = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up on each call: a live progress bar swaps sys.stderr to keep lines above itself.
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)
        _Handler.last_line = time.monotonic()


def last_line() -> float:
    """When it was written, by `time.monotonic`."""
    return _Handler.last_line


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


def listed(names: Sequence[str], shown: int = _NAMES_SHOWN) -> str:
    """The first few, and how many more there are."""
    more = len(names) - shown
    return ", ".join(names[:shown]) + f" and {more:,} more" * (more > 0)


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def print_paragraphs(*paragraphs: str) -> None:
    """Wrapped only for a terminal, so that a file keeps each on one line."""
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    for text in paragraphs:
        print("\n" + textwrap.fill(plain(text), width, break_long_words=False, break_on_hyphens=False))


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
