"""The order of annotation rounds, which are typed as numbers, dates or names."""

import re
from collections.abc import Iterable

import pandas as pd

from capo_jax.errors import CapoError

_YEAR_LAST = re.compile(r"(?<![\d./-])(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?![\d./-])")


def orders(rounds: Iterable[str]) -> list[dict[str, int]]:
    """Each round's rank. There are two rankings if no date tells whether the day or the month comes first."""
    typed = sorted(rounds, key=lambda text: (len(text), text))
    dates = [match for text in typed if (match := _YEAR_LAST.search(text))]
    day_first, month_first = (next((date.string for date in dates if int(date[at]) > 12), "") for at in (1, 3))
    if day_first and month_first:
        raise CapoError(
            f"The date {day_first!r} has its day first, and {month_first!r} its month. Write both as in 2024-01-31."
        )
    readings = {r"\3/\1/\4": dates and not month_first, r"\1/\3/\4": not day_first}
    return [_ranks(typed, [_YEAR_LAST.sub(form, text) for text in typed]) for form in readings if readings[form]]


def _ranks(typed: list[str], month_first: list[str]) -> dict[str, int]:
    """As numbers if all are, or else as times, or else as `typed` is, with "round 10" after "round 9"."""
    texts = pd.Series(month_first, dtype=object)
    keys = pd.to_numeric(texts, errors="coerce")
    if keys.isna().any():
        keys = pd.to_datetime(texts, errors="coerce", format="mixed", utc=True)
    order = range(len(typed)) if keys.isna().any() else keys.argsort(kind="stable")
    return {typed[index]: rank for rank, index in enumerate(order)}
