"""What the report says of label models: their scores, their differences from their controls, and a figure."""

from collections.abc import Iterable, Iterator

import numpy as np
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.evaluation.metrics.table import shown_in
from capo_jax.methods.table import METHODS, compared
from capo_jax.report import gains
from capo_jax.report.ladders import Findings, Ladder, Rung
from capo_jax.report.verdicts import ONE_SEED, is_underpowered, none_yet, shown_interval
from capo_jax.storage import Record

METRICS = (*shown_in("labels")[:6], "label_accuracy")

_OF_DIFFERENCES = ("p_value", "detectable")


def methods_of(findings: Findings) -> list[str]:
    return [method for method in findings.methods if method not in findings.answering]


def verdict(findings: Findings, ladder: Ladder) -> str:
    """Of the ladder's largest model."""
    if findings.split != "test":
        return none_yet(findings, ladder)
    rung, methods = ladder.rungs[-1], [METHODS[name] for name in methods_of(findings)]
    claims = [(method.name, control, method.metric) for method in methods for control in method.claims]
    plain = [(method.name, control, method.metric) for method in methods for control in method.baselines[:1]]
    found = "; ".join(_judged(findings, rung, claims)) or "; ".join(_judged(findings, rung, plain))
    sentence = f"On {findings.name} ({findings.split}), {found or 'no label model ran beside its control'}."
    return f"{sentence} {ONE_SEED}." if found and rung.scores.seed.nunique() == 1 else sentence


def _judged(findings: Findings, rung: Rung, claims: Iterable[tuple[str, str, str]]) -> Iterator[str]:
    for method, control, metric in claims:
        if difference := rung.estimate(metric, method, control):
            interval = difference.interval()
            is_better = (interval.estimate < 0) == (findings.results.better(metric) == "lower")
            change = "better than" if is_better else "worse than"
            change = change if interval.excludes_zero else "not detectably different from"
            is_open = not interval.excludes_zero and is_underpowered(metric, difference.detectable())
            said = f"{method} is {change} {control} in {metric.replace('_', ' ')}, {shown_interval(interval)}"
            yield said + ", which is inconclusive" * is_open


def score_rows(findings: Findings, ladder: Ladder, rung: Rung) -> Iterator[Record]:
    for method in [*methods_of(findings), HUMAN]:
        for metric in METRICS:
            if found := rung.estimate(metric, method):
                place = {"ladder": ladder.name, "model": rung.model_of(method), "method": method, "metric": metric}
                yield place | {name: own for name, own in gains.columns(found).items() if name not in _OF_DIFFERENCES}


def difference_rows(findings: Findings, ladder: Ladder, rung: Rung) -> Iterator[Record]:
    for method, control in (pair for pair in compared(methods_of(findings)) if HUMAN not in pair):
        for metric in METRICS:
            if found := rung.estimate(metric, method, control):
                place = {"ladder": ladder.name, "model": rung.model_of(method), "comparison": f"{method} - {control}"}
                yield place | {"metric": metric} | gains.columns(found)


def figure(rows: list[Record]) -> Figure:
    """Of one model's `score_rows`. The floor is dashed."""
    methods = list(dict.fromkeys(row["method"] for row in rows if row["method"] != HUMAN))
    drawn, panels = pages.panels(len(METRICS) - 1, columns=3, size=(3.1, 0.8 + 0.17 * len(methods)))
    for index, (axes, metric) in enumerate(zip(panels, METRICS, strict=False)):
        for row in (row for row in rows if row["metric"] == metric):
            if row["method"] == HUMAN:
                axes.axvline(row["estimate"], color="black", linestyle="--", linewidth=1)
                continue
            errors = np.maximum([[row["estimate"] - row["low"]], [row["high"] - row["estimate"]]], 0)
            colour = pages.COLOURS[len(METHODS[row["method"]].baselines) > 1]
            axes.errorbar(row["estimate"], methods.index(row["method"]), xerr=errors, fmt="o", ms=4, color=colour)
        axes.set_yticks(range(len(methods)), methods if index % 3 == 0 else [""] * len(methods))
        axes.set(title=metric, ylim=(len(methods) - 0.5, -0.5))
    return drawn
