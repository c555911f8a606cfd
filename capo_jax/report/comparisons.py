"""comparisons.csv: paired differences between methods."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from capo_jax.data import crowds
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.statistics import intervals
from capo_jax.methods.table import METHODS, claims, compared
from capo_jax.report.faults import Faults
from capo_jax.report.selection import scoring
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import Results

COLUMNS = (
    *("cells", "dataset", "model", "split", "method", "baseline", "annotator", "metric"),
    *("difference", "low", "high", "items", "seeds", "seed_sd"),
    *("low_items", "high_items", "primary", "p_value", "p_corrected"),
    *("low_people", "high_people", "detectable", "fault"),
)


def main_metric(found: Collection[str]) -> str:
    """The paper's measure: attribution, or without explanations the labels' accuracy."""
    return next((metric for metric in ("attribution", "label_accuracy") if metric in found), "nll")


def primary(pairs: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
    """Of (method, control) pairs, the one to compare in NLL. A baseline at equal cost has the same by construction."""
    return next((pair for pair in pairs if not METHODS[pair[1]].matches), None)


def compare(results: Results, groups: Iterable[list[Cell]] | None = None) -> pd.DataFrame:
    """Within each group of cells. By default, those that differ only in seed or fold are pooled."""
    scores = results.scores.assign(seed=results.seeds_of(results.scores))
    rows, models = scores.groupby(["cell", "split"]).indices, results.totals.groupby("cell").model.first()
    rates = results.totals[results.totals.metric.isin(["parse_rate", "nll"]) & (results.totals.annotator == EVERYONE)]
    parts: list[dict] = []
    for cells in results.replicates if groups is None else groups:
        settings = cells[0].settings
        splits = list(dict.fromkeys(split for cell in cells for split in cell.settings["eval.splits"]))
        for split in splits:
            if own := [cell.number for cell in scoring(cells, split) if (cell.number, split) in rows]:
                table = intervals.ScoreTable(scores.take(np.concatenate([rows[number, split] for number in own])))
                faults = Faults.find(rates[rates.cell.isin(own) & (rates.split == split)], results.receipts)
                place = " ".join(str(cell.number) for cell in cells), settings["data.source"], models[cells[0].number]
                is_final = split == max(splits)  # Test, if it ran.
                parts += _compare(table, settings["methods"], (*place, split), is_final, faults)
    return pd.DataFrame({name: np.concatenate([part[name] for part in parts] or [[]]) for name in COLUMNS})


def _compare(
    table: intervals.ScoreTable, methods: tuple[str, ...], place: tuple, is_final: bool, faults: Faults
) -> Iterator[dict]:
    """The columns of one group's rows on one split, which are corrected together."""
    names, summaries, pairs = [], [], list(compared(methods))
    for annotator in table.annotators if len(table.annotators) - 1 <= crowds.LINEUP else [EVERYONE]:
        own, found = table.estimates(pairs, annotator)
        if found:
            names += [(*place, method, baseline, annotator, metric) for method, baseline, metric in own]
            summaries.append(found.summary())
    if names:
        columns = {key: np.concatenate([summary[key] for summary in summaries]) for key in summaries[0]}
        first, reasons = primary(claims(methods)), {pair: faults.of(*pair) for pair in pairs}
        columns["primary"] = np.array([is_final and (n[4:6], *n[6:]) == (first, EVERYONE, "nll") for n in names])
        columns["p_corrected"] = intervals.corrected(columns["p_value"], columns["primary"])
        columns["fault"] = np.array([reasons[name[4], name[5]] for name in names], object)
        yield (
            dict(zip(COLUMNS, np.array(names, object).T, strict=False)) | columns | {"difference": columns["estimate"]}
        )
