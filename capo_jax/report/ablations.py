"""The settings of one model, side by side and as paired differences."""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from capo_jax.evaluation.statistics.intervals import ScoreTable
from capo_jax.report import comparisons, gains
from capo_jax.report.ladders import Findings, Rung
from capo_jax.report.selection import Group, tuned_keys
from capo_jax.settings.config import shown
from capo_jax.storage import Record

_ALL_PAIRS = 32  # With more settings than this, only neighbours along one key are compared.


def lines(findings: Findings) -> Iterator[tuple[str, dict[str, dict[Any, Rung]]]]:
    """Each key that was varied while all others stood still, and its rungs by those others and by its own value."""
    groups = findings.answering_groups
    keys = tuned_keys([cells[0].settings for cells in groups]) if groups else []
    rungs = [_rung(findings, cells) for cells in groups] if set(keys) - {"model.name"} else []
    for key in (key for key in keys if key != "model.name"):
        found: dict[str, dict[Any, Rung]] = {}
        for cells, rung in zip(groups, rungs, strict=True):
            others = _title(cells, [other for other in keys if other != key])
            found.setdefault(others, {})[cells[0].settings.get(key)] = rung
        if found := {others: own for others, own in found.items() if len(own) > 1}:
            yield key, found


def difference_rows(findings: Findings) -> list[Record]:
    """One setting minus another, for each method that they reach and for CAPO minus its fairest controls."""
    by_model: dict[str, list[Group]] = {}
    for cells in findings.answering_groups:
        by_model.setdefault(cells[0].settings["model.name"], []).append(cells)
    return gains.with_corrections(
        [row for model, groups in by_model.items() for row in _differences(findings, model, groups)]
    )


def _differences(findings: Findings, model: str, groups: list[Group]) -> Iterator[Record]:
    if not (keys := tuned_keys([cells[0].settings for cells in groups])):
        return
    scores = (_rung(findings, cells).scores for cells in groups)
    named = pd.concat(own.assign(method=f"{index}:" + own.method) for index, own in enumerate(scores))
    table = ScoreTable(named, findings.bootstrap, findings.compared)
    pairs = list(dict.fromkeys(filter(None, [comparisons.primary(findings.claims), *findings.claims[:1]])))
    for index, (method, control) in itertools.product(range(len(groups)), pairs):
        table.add_difference(f"{index}:{method} - {control}", f"{index}:{method}", f"{index}:{control}")
    subjects = [*map(" - ".join, pairs), *findings.answering]
    for i, j in _pairs(groups, keys):
        first, second = groups[i], groups[j]
        if tuned_keys([first[0].settings, second[0].settings]):
            found = list(table.each([(f"{j}:{subject}", f"{i}:{subject}") for subject in subjects]))
            reached = {name for (name, _, _), difference in found if difference.estimate}
            place = {"model": model, "setting": _title(second, keys), "minus": _title(first, keys)}
            for (name, _, metric), difference in (each for each in found if each[0][0] in reached):
                yield place | {"of": name.partition(":")[2], "metric": metric} | gains.columns(difference)


def _pairs(groups: list[Group], keys: list[str]) -> list[tuple[int, int]]:
    if len(groups) <= _ALL_PAIRS:
        return list(itertools.combinations(range(len(groups)), 2))
    along: dict[tuple[str, str], list[int]] = {}
    for key, (index, cells) in itertools.product(keys, enumerate(groups)):
        along.setdefault((key, _title(cells, [other for other in keys if other != key])), []).append(index)
    return sorted({pair for indices in along.values() for pair in itertools.pairwise(indices)})


def _rung(findings: Findings, cells: Group) -> Rung:
    return findings.rung(dict.fromkeys(findings.answering, cells))


def _title(cells: Group, keys: list[str]) -> str:
    return " ".join(f"{key}={shown(cells[0].settings.get(key))}" for key in keys)
