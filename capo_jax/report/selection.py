"""Chooses each method's setting on dev, where several ran."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from capo_jax.evaluation import item_scores
from capo_jax.methods.table import METHODS
from capo_jax.settings.config import Settings, result_settings, shown
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import REPLICATE_KEYS, Results

Group = list[Cell]  # Cells that differ only in seed, fold or the splits that they scored.

_SHORTFALLS: dict[str, Callable[[float], float]] = {"higher": operator.neg, "lower": operator.pos, "zero": abs}
_NOT_TUNED = {
    *REPLICATE_KEYS,
    "methods",
    "model.family",
    "eval.splits",
    "eval.encoder",
    "eval.metrics",
    "eval.temperatures",
    "eval.curves",
}


def scoring(cells: Group, split: str) -> Group:
    """Those that scored `split`. A seed that ran again with another split counts once."""
    return list({replicate(cell): cell for cell in cells if split in cell.settings["eval.splits"]}.values())


def shares(cells: Group, split: str) -> bool:
    """Whether every seed and fold scored `split`."""
    return len(scoring(cells, split)) == len(set(map(replicate, cells)))


def replicate(cell: Cell) -> str:
    return "/".join(str(cell.settings[key]) for key in REPLICATE_KEYS)


def favours_caricature(metric: str) -> bool:
    return metric.startswith("attribution") and metric != "attribution_excess"


@dataclasses.dataclass
class Selector:
    """
    Attributes:
        asked: The metric to choose by. Otherwise it is NLL, and for label models the one they are made for.
        choices: (model, method, setting), filled in as they are made, as are `warnings`.
    """

    results: Results
    asked: str
    choices: list[tuple[str, str, str]] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def metric_for(self, method: str) -> str:
        scores = self.results.scores
        wanted = (name for name in (self.asked, METHODS[method].metric, "nll") if name in scores)
        return next((name for name in wanted if scores[name][scores.method == method].count()), "label_accuracy")

    def choose(self, model: str, groups: Sequence[Group]) -> dict[str, Group]:
        """The cells that each method is to be read from. One fold's dev is another's test, so each chooses its own."""
        chosen: dict[str, Group] = {}
        for fold in _by_fold(sorted(groups, key=lambda cells: -len(cells[0].settings["methods"]))):
            best: dict[str, list[Group]] = {}
            for method in METHODS.values():
                # A baseline at equal cost has that cost only beside the very model that it was matched to.
                allowed = best.get(method.matches, fold)
                if own := [cells for cells in allowed if method.name in cells[0].settings["methods"]]:
                    best[method.name] = self._best(model, own, method.name)
                    chosen.setdefault(method.name, []).extend(best[method.name][0])
        return chosen

    def _best(self, model: str, groups: list[Group], method: str) -> list[Group]:
        """Several tie where the keys in which they differ do not reach the method."""
        grid = [cells[0].settings for cells in groups]
        if not (keys := tuned_keys(grid)):
            return groups
        metric = self.metric_for(method)
        values = [self._dev_value(cells, method, metric) for cells in groups]
        if any(map(math.isnan, values)):
            if any(self.results.scores_of(cells, "dev").empty for cells in groups):
                self.warnings.append(
                    f"Several settings of {model} ran, but not all on dev. The first is shown, not the best."
                )
            return [cells for cells in groups if not tuned_keys([grid[0], cells[0].settings])]
        least = min(values, key=_SHORTFALLS[self.results.better(metric)])
        tied = [cells for cells, value in zip(groups, values, strict=True) if value == least]
        if len(tied) < len(groups):
            best = tied[0][0].settings
            keys = [key for key in keys if key not in tuned_keys([cells[0].settings for cells in tied])]
            named = ["data.fold", *keys] if best["data.folds"] else keys
            self.choices.append((model, method, " ".join(f"{key}={shown(best.get(key))}" for key in named)))
            for key in _on_edge(best, grid, keys):
                self.warnings.append(
                    f"For {method} on {model}, the best {key} ({best[key]}) lies on the edge of the grid."
                )
        return tied

    def _dev_value(self, cells: Group, method: str, metric: str) -> float:
        scores = self.results.scores_of(scoring(cells, "dev"), "dev")
        return item_scores.mean(scores[scores.method == method], metric)


def tuned_keys(settings: Sequence[Settings]) -> list[str]:
    """The keys that differ, other than those that pick what is run or reported."""
    keys = result_settings({key: value for own in settings for key, value in own.items()})
    return [key for key in keys if key not in _NOT_TUNED and len({own.get(key) for own in settings}) > 1]


def _by_fold(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """For each fold, those of `groups` that have it, with its cells alone."""
    for fold in sorted({cell.settings["data.fold"] for cells in groups for cell in cells}):
        yield [own for cells in groups if (own := [cell for cell in cells if cell.settings["data.fold"] == fold])]


def _on_edge(best: Settings, grid: Sequence[Settings], keys: Sequence[str]) -> Iterator[str]:
    for key in keys:
        values = [settings[key] for settings in grid if key in settings]
        # Nothing lies beyond a zero.
        if type(best.get(key)) in (int, float) and best[key] and best[key] in (min(values), max(values)):
            yield key
