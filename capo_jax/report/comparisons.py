"""comparisons.csv: paired differences between methods."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pandas as pd

from capo_jax.data import crowds
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.statistics import intervals
from capo_jax.methods.table import claims, compared
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import Results

COLUMNS = (
    *("cells", "dataset", "model", "split", "method", "baseline", "annotator", "metric"),
    *("difference", "low", "high", "items", "seeds", "seed_sd"),
    *("low_items", "high_items", "primary", "p_value", "p_corrected"),
)


def main_metric(found: Collection[str]) -> str:
    """Attribution, or for data without explanations the labels' accuracy."""
    return "attribution" if "attribution" in found else "label_accuracy"


def compare(results: Results, groups: Iterable[list[Cell]] | None = None) -> pd.DataFrame:
    """Within each group of cells. By default, those that differ only in seed or fold are pooled."""
    scores = results.scores.assign(seed=results.seeds_of(results.scores))
    rows, models = scores.groupby(["cell", "split"]).indices, results.totals.groupby("cell").model.first()
    parts: list[dict] = []
    for cells in results.replicates if groups is None else groups:
        settings = cells[0].settings
        for split in settings["eval.splits"]:
            if own := [rows[cell.number, split] for cell in cells if (cell.number, split) in rows]:
                table = intervals.ScoreTable(scores.take(np.concatenate(own)))
                place = " ".join(str(cell.number) for cell in cells), settings["data.source"], models[cells[0].number]
                is_final = split == max(settings["eval.splits"])  # Test, if it ran.
                parts += _compare(table, settings["methods"], (*place, split), is_final)
    return pd.DataFrame({name: np.concatenate([part[name] for part in parts] or [[]]) for name in COLUMNS})


def _compare(table: intervals.ScoreTable, methods: tuple[str, ...], place: tuple, is_final: bool) -> Iterator[dict]:
    """The columns of one group's rows on one split, which are corrected together."""
    names, summaries, pairs = [], [], list(compared(methods))
    for annotator in table.annotators if len(table.annotators) - 1 <= crowds.LINEUP else [EVERYONE]:
        own, found = table.estimates(pairs, annotator)
        if found:
            names += [(*place, method, baseline, annotator, metric) for method, baseline, metric in own]
            summaries.append(found.summary())
    if names:
        columns = {key: np.concatenate([summary[key] for summary in summaries]) for key in summaries[0]}
        primary = [(*claim, EVERYONE, main_metric({name[-1] for name in names})) for claim in claims(methods)[:1]]
        columns["primary"] = np.array([is_final and name[4:] in primary for name in names])
        columns["p_corrected"] = intervals.corrected(columns["p_value"], columns["primary"])
        yield (
            dict(zip(COLUMNS, np.array(names, object).T, strict=False)) | columns | {"difference": columns["estimate"]}
        )
