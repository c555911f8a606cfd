"""Sorts a sweep's results into ladders: models that differ only in size, so that a trend may be fitted."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pandas as pd

from capo_jax.console import compact
from capo_jax.evaluation.item_scores import EVERYONE, HUMAN
from capo_jax.evaluation.metrics.table import shown_in
from capo_jax.evaluation.statistics import intervals
from capo_jax.evaluation.statistics.intervals import Interval, Resampled
from capo_jax.methods import table
from capo_jax.methods.table import METHODS
from capo_jax.report import receipts
from capo_jax.report.comparisons import main_metric
from capo_jax.report.faults import Faults
from capo_jax.report.selection import Group, Selector, favours_caricature, replicate, scoring, shares, tuned_keys
from capo_jax.settings.config import shown
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import Results

AMOUNT_KEYS = ("data.per_annotator", "data.train_fraction")
# Settings that change the question. They make another ladder, as amounts of data do, and are never tuned.
_QUESTION_KEYS = (
    *("data.annotators", "data.max_items", "data.folds", "eval.max_items", "eval.per_annotator"),
    *("data.exclude", "data.validated_only", "data.split_seed", "data.label_column", "data.input_columns"),
    *("eval.temperature", "data.max_prompt_tokens", "data.max_response_tokens", "eval.source", "model.revision"),
    *("data.min_annotations", "adapt.annotations", "fairness.swaps", "fairness.weight", "capo.max_cost"),
)


@dataclasses.dataclass
class Rung:
    """One model, with each method at the setting that was chosen for it. Seeds and folds are pooled.

    Attributes:
        scores: The column `cell` names the seed and fold, so methods from different cells pair up.
        temperatures: Likewise.
        cells: The numbers of those that it is read from.
        examples: The training annotations of a scored annotator, on average. NaN if they are not on record.
    """

    scores: pd.DataFrame
    temperatures: pd.DataFrame
    totals: pd.DataFrame
    bootstrap: intervals.Bootstrap
    cells: set[int]
    faults: Faults
    examples: float
    is_tuned: bool = False
    _estimates: dict[tuple, dict[str, Resampled]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def model(self) -> str:
        return self.totals.model.iloc[0]

    @functools.cached_property
    def parameters(self) -> int:
        return int(self.totals.parameters.iloc[0])

    def estimate(
        self, metric: str, method: str, baseline: str | None = None, annotator: str = EVERYONE
    ) -> Resampled | None:
        if (key := (method, baseline, annotator)) not in self._estimates:
            self._estimates[key] = {name[2]: own for name, own in self._table.each([(method, baseline)], annotator)}
        return self._estimates[key].get(metric)

    def seed_means(self, metric: str, method: str) -> np.ndarray:
        return self._table.seed_means(method, metric)

    @property
    def tokens(self) -> float:
        """Of the responses of `examples`, going by the length of the held-out ones."""
        if not {"tokens", "responses"} <= set(self.scores) or not self.scores.responses.sum():
            return math.nan
        return float(self.examples * self.scores.tokens.sum() / self.scores.responses.sum())

    def interval(self, metric: str, method: str, annotator: str = EVERYONE) -> Interval:
        """With no bounds for a figure of a whole set, and all NaN for one that the method does not have."""
        if resampled := self.estimate(metric, method, annotator=annotator):
            return resampled.interval()
        return Interval(self._means["value"].get((method, annotator, metric), math.nan), math.nan, math.nan)

    def curve(self, method: str) -> Iterator[tuple[float, float, Interval]]:
        """(temperature, NLL, attribution), from the sharpest on."""
        own = self.temperatures[self.temperatures.method == method] if "attribution" in self.temperatures else None
        for temperature, rows in own.groupby("temperature") if own is not None else ():
            scores = intervals.ScoreTable(rows, self.bootstrap, ("nll", "attribution"))
            if len(found := [each.interval() for _, each in scores.each([(method, None)])]) == 2:
                yield temperature, found[0].estimate, found[1]

    def model_of(self, method: str) -> str:
        """A label model's encoder need not be the rung's model."""
        return next(iter(self.totals.model[self.totals.method == method]), self.model)

    def flops(self, method: str) -> float:
        flops = self._means["training_flops"]
        return flops.get((method, EVERYONE, "nll"), flops.get((method, EVERYONE, "label_accuracy"), math.nan))

    @functools.cached_property
    def _table(self) -> intervals.ScoreTable:
        return intervals.ScoreTable(self.scores, self.bootstrap)

    @functools.cached_property
    def _means(self) -> dict[str, dict]:
        return self.totals.groupby(["method", "annotator", "metric"])[["value", "training_flops"]].mean().to_dict()


@dataclasses.dataclass(frozen=True)
class Ladder:
    """
    Attributes:
        series: The name that it shares with ladders that differ only in their amount of data.
        rungs: Smallest first.
        amount: The settings of that amount, if the sweep varies it.
    """

    series: str
    rungs: list[Rung]
    amount: str = ""

    @functools.cached_property
    def name(self) -> str:
        if self.amount and not math.isnan(self.examples):
            return f"{self.series}, {shown_amount(self.examples, self.tokens)} each"
        return ", ".join(filter(None, [self.series, self.amount]))

    @functools.cached_property
    def examples(self) -> float:
        """One figure for all sizes, whose seeds may draw slightly different amounts."""
        return float(np.mean([rung.examples for rung in self.rungs]).round(1))

    @property
    def tokens(self) -> float:
        return float(np.mean([rung.tokens for rung in self.rungs]))

    def points(self, metric: str, method: str, baseline: str | None = None) -> list[tuple[Rung, Resampled]]:
        rungs = (rung for rung in self.rungs if not rung.faults.leave_nothing(method, baseline or "", metric))
        return [(rung, point) for rung in rungs if (point := rung.estimate(metric, method, baseline))]


@dataclasses.dataclass
class Findings:
    """The finished cells of one data set, on one split.

    Attributes:
        selection: The dev metric by which settings are chosen. By default, the cells' `report.select`.
        version: Its place in `results.versions`. Only the first ran on the latest data, weights and functions.
    """

    results: Results
    dataset: str
    selection: str = ""
    version: int = 0

    @property
    def name(self) -> str:
        return f"{self.dataset}, stale version {self.version}" if self.version else self.dataset

    @functools.cached_property
    def groups(self) -> list[Group]:
        own = {
            cell.number for cell in self.results.versions[self.version] if cell.settings["data.source"] == self.dataset
        }
        return [cells for cells in self.results.replicates if cells[0].number in own]

    @functools.cached_property
    def split(self) -> str:
        """Test, unless some model has no setting whose seeds all scored it, and dev can stand in."""
        models = {
            split: {cells[0].settings["model.name"] for cells in self.groups if shares(cells, split)}
            for split in ("dev", "test")
        }
        return "dev" if models["dev"] - models["test"] else "test"

    @functools.cached_property
    def shown(self) -> list[Group]:
        """Each group's cells that scored the split. All tables and figures are of these."""
        return [own for cells in self.groups if (own := scoring(cells, self.split))]

    @functools.cached_property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(method for cells in self.groups for method in cells[0].settings["methods"]))

    @functools.cached_property
    def answering_groups(self) -> list[Group]:
        return list(filter(_answers, self.shown))

    @functools.cached_property
    def answering(self) -> list[str]:
        """The methods that answer for one annotator at a time. Label models have a section of their own."""
        return [method for method in self.methods if METHODS[method].answers]

    @functools.cached_property
    def claims(self) -> list[tuple[str, str]]:
        return table.claims(self.methods)

    @functools.cached_property
    def metrics(self) -> set[str]:
        totals = self.results.totals
        return set(totals.metric[totals.cell.isin([cell.number for cells in self.groups for cell in cells])].unique())

    @property
    def main_metric(self) -> str:
        return main_metric(self.metrics)

    @functools.cached_property
    def compared(self) -> list[str]:
        extra = (metric for cells in self.groups for metric in cells[0].settings["eval.metrics"])
        return [metric for metric in dict.fromkeys([*shown_in("differences"), *extra]) if metric in self.metrics]

    @functools.cached_property
    def bootstrap(self) -> intervals.Bootstrap:
        cells = [cell for cells in self.groups for cell in cells]
        return intervals.Bootstrap(self.results.scores_of(cells, self.split)["item"].unique())

    @functools.cached_property
    def selector(self) -> Selector:
        stored = (cell.settings["report.select"] for cells in self.groups[::-1] for cell in cells)
        asked = self.selection or next(filter(None, stored), "")
        if favours_caricature(asked):
            return Selector(self.results, "", warnings=[f"{asked} favours caricature, so NLL chooses any settings."])
        if asked and not (asked in self.metrics and asked in self.results.scores):
            return Selector(self.results, "", warnings=[f"Its items have no {asked}, so NLL chooses any settings."])
        return Selector(self.results, asked)

    @functools.cached_property
    def ladders(self) -> list[Ladder]:
        """Never across families, across LoRA and full tuning, or across amounts of data."""
        sorted_groups: dict[tuple[str, str], dict[str, list[Group]]] = {}
        for cells in self.groups:
            settings, varied = cells[0].settings, cells[0].varied
            if scoring(cells, self.split):
                model, family = self.results.totals_of(cells, self.split)[["model", "family"]].iloc[0]
                tuning = "LoRA" if settings["lora.rank"] else "full tuning"
                if not _answers(cells):
                    tuning = "fine-tuned" if settings["encoder.learning_rate"] else "frozen"
                question = [f"{key}={shown(varied[key])}" for key in _QUESTION_KEYS if key in varied]
                name = ", ".join([family, tuning, *question])
                amount = ", ".join(f"{key}={shown(varied[key])}" for key in AMOUNT_KEYS if key in varied)
                sorted_groups.setdefault((name, amount), {}).setdefault(model, []).append(cells)
        return [
            Ladder(name, sorted(map(self._choose_rung, own, own.values()), key=lambda rung: rung.parameters), amount)
            for (name, amount), own in sorted_groups.items()
        ]

    @property
    def rungs(self) -> list[Rung]:
        return [rung for ladder in self.ladders for rung in ladder.rungs]

    def rung(self, chosen: Mapping[str, Group], is_tuned: bool = False) -> Rung:
        """From the cells that each method is to be read from."""
        chosen = {method: scoring(cells, self.split) for method, cells in chosen.items()}
        cells = {cell.number: replicate(cell) for own in chosen.values() for cell in own}
        frames = (self.results.scores, self.results.temperatures, self.results.totals)
        rows = [self._rows(frame, chosen) for frame in frames]
        faults = Faults.find(rows[-1], self.results.receipts)
        scores, temperatures, totals = (
            own.assign(cell=own.cell.map(cells), seed=self.results.seeds_of(own)) for own in rows
        )
        examples = self._examples(next(iter(chosen.values()))[0], cells.keys(), scores)
        return Rung(scores, temperatures, totals, self.bootstrap, set(cells), faults, examples, is_tuned)

    def _examples(self, cell: Cell, numbers: Collection[int], scores: pd.DataFrame) -> float:
        """Of the annotators whom every method serves."""
        methods = scores[scores.annotator != EVERYONE].groupby("annotator").method.nunique()
        served = methods.index[methods == methods.max()]
        own = (receipt for receipt in self.results.receipts if receipt["cell"] in numbers and "splits" in receipt)
        counts = [count for receipt in own for count in receipts.annotations_written(receipt, served)]
        most = cell.settings["data.per_annotator"] or math.nan
        return float(np.fmin(counts, most).mean()) if counts else most

    def _rows(self, frame: pd.DataFrame, chosen: Mapping[str, Group]) -> pd.DataFrame:
        numbers = {method: [cell.number for cell in cells] for method, cells in chosen.items()}
        frame = frame[frame.cell.isin(set().union(*numbers.values())) & (frame.split == self.split)]
        return pd.concat(frame[(frame.method == method) & frame.cell.isin(own)] for method, own in numbers.items())

    def _choose_rung(self, model: str, groups: list[Group]) -> Rung:
        chosen = {HUMAN: max(groups, key=lambda cells: (_answers(cells), len(cells)))} | self.selector.choose(
            model, groups
        )
        searched = set(self.results.tuning.get("cell", ())) & {cell.number for cells in groups for cell in cells}
        return self.rung(chosen, bool(searched or tuned_keys([cells[0].settings for cells in groups])))


def findings_of(results: Results, selection: str = "") -> list[Findings]:
    parts = itertools.product(range(len(results.versions)), results.totals.dataset.unique())
    return [own for version, name in parts if (own := Findings(results, name, selection, version)).groups]


def shown_amount(examples: float, tokens: float) -> str:
    return f"{examples:,.0f} examples" + ("" if math.isnan(tokens) else f" ({compact(round(tokens))} tokens)")


def _answers(cells: Group) -> bool:
    return any(METHODS[method].answers for method in cells[0].settings["methods"])
