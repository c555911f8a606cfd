"""The results of a work directory, as DataFrames."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Self

import pandas as pd

from capo_jax.errors import CapoError
from capo_jax.evaluation.metrics.table import METRICS
from capo_jax.settings import registry
from capo_jax.settings.config import result_settings
from capo_jax.storage import Record
from capo_jax.workdir import versions, views
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir

REPLICATE_KEYS = ("seed", "data.fold")
_POOLED_OVER = (*REPLICATE_KEYS, "eval.splits")


@dataclasses.dataclass(frozen=True)
class Results:
    """
    Attributes:
        totals: results.csv.
        scores: The figures of each item: ids and numbers, no text.
        temperatures: Those of each item at each of `eval.temperatures`.
        receipts: Of the cells that have one.
        tuning: tuning.csv. Empty if nothing was tuned.
    """

    workdir: Workdir
    totals: pd.DataFrame
    scores: pd.DataFrame
    temperatures: pd.DataFrame
    receipts: list[Record]
    tuning: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)

    @classmethod
    def read(cls, workdir: Workdir) -> Self:
        """Writes nothing."""
        view = views.view(Workdir.open(workdir.root))
        if not view.rows:
            raise CapoError(f"{workdir.root / views.TOTALS} has no rows: no cell has finished yet.")
        return cls.of(view)

    @classmethod
    def of(cls, view: views.View) -> Self:
        own = view.tables
        for receipt in view.receipts:
            registry.recall(receipt)
        return cls(
            view.workdir,
            own[views.TOTALS],
            own[views.SCORES],
            own[views.TEMPERATURES],
            view.receipts,
            own[views.TUNING],
        )

    @functools.cached_property
    def versions(self) -> list[list[Cell]]:
        """Finished cells, in parts that mix no data, weights or functions. The part that ran last comes first."""
        return versions.partition(self.workdir.cells)

    @functools.cached_property
    def replicates(self) -> list[list[Cell]]:
        """Finished cells, in groups that are of one version, and differ only in seed, fold or the splits scored."""
        groups: dict[tuple, list[Cell]] = {}
        for version, cells in enumerate(self.versions):
            for cell in cells:
                shared = (item for item in result_settings(cell.settings).items() if item[0] not in _POOLED_OVER)
                groups.setdefault((version, frozenset(shared)), []).append(cell)
        return sorted(groups.values(), key=lambda cells: cells[0].number)

    @functools.cached_property
    def stale(self) -> dict[int, str]:
        """By cell, why it no longer shows what its settings would give."""
        return versions.stale(self.workdir.cells)

    def with_settings(self, rows: pd.DataFrame) -> pd.DataFrame:
        """With a column for each setting that differs among the cells."""
        cells = self.workdir.cells
        keys = dict.fromkeys(key for cell in cells for key in cell.varied if key not in rows)
        columns = {key: pd.Series({cell.number: cell.settings.get(key) for cell in cells}) for key in keys}
        return rows.assign(**{key: rows.cell.map(values) for key, values in columns.items()})

    def scores_of(self, cells: Iterable[Cell], split: str) -> pd.DataFrame:
        return self.scores[self.scores.cell.isin([cell.number for cell in cells]) & (self.scores.split == split)]

    def totals_of(self, cells: Iterable[Cell], split: str) -> pd.DataFrame:
        return self.totals[self.totals.cell.isin([cell.number for cell in cells]) & (self.totals.split == split)]

    def seeds_of(self, rows: pd.DataFrame) -> pd.Series:
        return rows.cell.map({cell.number: cell.settings["seed"] for cell in self.workdir.cells})

    def better(self, metric: str) -> str:
        """Its direction. That of a registered metric is in the receipts."""
        stored = (own["better"] for r in self.receipts if (own := r.get("registered", {}).get(f"metric {metric}")))
        return METRICS[metric].better if metric in METRICS else next(stored, "higher")
