"""A receipt as the rows of two tables."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from capo_jax import pages
from capo_jax.storage import Record

_ENTRIES_SHOWN = 12


def fact_rows(receipt: Record) -> Iterator[Record]:
    facts = {name: value for name, value in receipt.items() if name not in ("cell", "splits", "baselines", "methods")}
    facts |= {f"{split} split": about for split, about in receipt["splits"].items()}
    facts |= {f"baselines on {split}": about for split, about in receipt["baselines"].items()}
    for method, about in receipt["methods"].items():
        facts[method] = {name: value for name, value in about.items() if name != "scores"}
    return ({"of": name.replace("_", " "), "receipt": text} for name, value in facts.items() if (text := _said(value)))


def score_rows(receipt: Record, split: str) -> Iterator[Record]:
    for method, about in receipt["methods"].items():
        if figures := about["scores"].get(split):
            own = {name: float("nan") if value is None else value for name, value in figures.items()}
            yield {"method": method, **own, "recall": _said(figures["recall"], depth=2)}


def annotations_written(receipt: Record, annotators: Iterable[str]) -> list[float]:
    """In training. A receipt counts each one's items, and the annotations of all."""
    shares = receipt["annotators"]["coverage"]
    scale = receipt["splits"]["train"]["annotations"] / sum(shares.values())
    return [shares[name] * scale for name in annotators if name in shares]


def _said(value: Any, depth: int = 0) -> str:
    """A line for each entry of the outer level, and commas within."""
    if isinstance(value, Mapping):
        parts = [f"{name}: {text}" for name, each in value.items() if (text := _said(each, depth + 1))]
    elif isinstance(value, list):
        parts = list(map(pages.show, value))
    else:
        return "" if value is None else str(value).lower() if isinstance(value, bool) else pages.show(value)
    more = [f"and {len(parts) - _ENTRIES_SHOWN} more"] if len(parts) > _ENTRIES_SHOWN else []
    is_nested = isinstance(value, Mapping) and any(isinstance(each, Mapping) for each in value.values())
    return ("\n" if not depth or is_nested else ", ").join(parts[:_ENTRIES_SHOWN] + more)
