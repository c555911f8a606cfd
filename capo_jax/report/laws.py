"""The laws of each method's losses: their table, their predictions, their sentences and their figure."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.console import compact
from capo_jax.errors import CapoError
from capo_jax.report import comparisons, figures
from capo_jax.report.ladders import Findings, Ladder, Rung
from capo_jax.scaling.laws import Estimate, Law, Point, why_no_law
from capo_jax.storage import Record

LOSSES = ("nll", "nll_label", "nll_explanation", "bits_per_byte", "author_log_loss", "energy_score")

_PANELS = 6
_LABEL = {"textcoords": "offset points", "fontsize": 7, "ha": "right"}


@dataclasses.dataclass(frozen=True)
class Series:
    """Ladders that differ only in their amount of data, and their laws by method and metric."""

    findings: Findings
    name: str
    ladders: list[Ladder]
    laws: dict[tuple[str, str], Law]

    @property
    def methods(self) -> list[str]:
        return [method for method, metric in self.laws if metric == "nll"]

    @property
    def most_data(self) -> Ladder:
        return max(self.ladders, key=lambda ladder: ladder.examples)


def predicted_sizes(asked: Iterable[str | float]) -> tuple[float, ...]:
    asked = list(asked)
    with contextlib.suppress(ValueError):
        sizes = sorted(set(map(float, asked)))
        if all(1000 <= size <= 1e15 for size in sizes):
            return tuple(sizes)
    raise CapoError(f"{','.join(map(str, asked))!r} is not a list of parameter counts to predict, such as 1e9,12e9.")


def fit(findings: Findings) -> Iterator[Series]:
    by_name: dict[str, list[Ladder]] = {}
    for ladder in findings.ladders:
        by_name.setdefault(ladder.name if math.isnan(ladder.examples) else ladder.series, []).append(ladder)
    for name, ladders in by_name.items():
        rungs = [(ladder, rung) for ladder in ladders for rung in ladder.rungs]
        if why_no_law([Point(rung.parameters, ladder.examples, np.ones(1)) for ladder, rung in rungs]):
            continue
        modelled = [name for name in findings.answering if any(rung.estimate("nll", name) for _, rung in rungs)]
        points = {(method, metric): _points(rungs, method, metric) for metric in LOSSES for method in modelled}
        if laws := {key: Law(own) for key, own in points.items() if not why_no_law(own)}:
            yield Series(findings, name, ladders, laws)


def _points(rungs: Sequence[tuple[Ladder, Rung]], method: str, metric: str) -> list[Point]:
    """None at all if a loss is 0 somewhere, which no power law reaches."""
    points = [
        Point(rung.parameters, ladder.examples, rung.seed_means(metric, method), of_items)
        for ladder, rung in rungs
        if (of_items := rung.estimate(metric, method)) and not rung.faults.leave_nothing(method, method, metric)
    ]
    return points if all(np.isfinite(point.values).all() and point.values.min() > 0 for point in points) else []


def law_rows(series: Series) -> Iterator[Record]:
    findings, most = series.findings, series.most_data
    for (method, metric), law in series.laws.items():
        test = law.backtest
        yield {
            "dataset": findings.name,
            "ladder": series.name,
            "split": findings.split,
            "method": method,
            "metric": metric,
            "form": "with a limit" if law.has_limit else "pure power law",
            "amplitude": law.amplitude,
            **dict.fromkeys(("limit", "size_exponent", "data_exponent"), math.nan),
            **law.coefficients,
            "points": len(law.points),
            "examples": most.examples,
            "tokens": most.tokens,
            "backtest_parameters": int(test.parameters),
            "predicted": test.predicted,
            "observed": test.observed,
            "relative_error": test.relative_error,
        }


def prediction_rows(series: Series, sizes: Sequence[float]) -> Iterator[Record]:
    """Of each law and each gap to a control, with the most data that the law has seen."""

    def row(of: str, metric: str, size: float, found: Estimate, *laws: Law) -> Record:
        place = {"ladder": series.name, "of": of, "metric": metric, "parameters": int(size)}
        place["examples"] = max(point.examples for point in laws[0].points)
        return place | found._asdict() | {"backtest_error": float(np.max([x.backtest.relative_error for x in laws]))}

    for (method, metric), law in series.laws.items():
        if "size_exponent" not in law.coefficients:
            continue
        yield from (row(method, metric, size, law.predict(size), law) for size in sizes)
        for control in (control for name, control in series.findings.claims if name == method):
            if (other := series.laws.get((control, metric))) and _have_same_points(law, other):
                gaps = ((size, law.minus(other, size)) for size in sizes)
                yield from (row(f"{method} - {control}", metric, size, gap, law, other) for size, gap in gaps)


def _have_same_points(first: Law, second: Law) -> bool:
    ours, theirs = ([(point.parameters, point.examples) for point in law.points] for law in (first, second))
    return np.array_equal(ours, theirs, equal_nan=True)


def sentences(series: Series, sizes: Sequence[float]) -> Iterator[str]:
    """Of NLL: the law of SFT, or else of the first method, and what is predicted for it and the primary comparison."""
    if not series.methods:
        return
    findings, method = series.findings, "sft" if "sft" in series.methods else series.methods[0]
    law = series.laws[method, "nll"]
    parts = [f"On {findings.name} ({findings.split}), with {series.name}, the NLL of {method} follows {law.formula}."]
    if not law.has_limit:
        parts.append("The points cannot pin a limit down, so this is a pure power law.")
    if not law.coefficients.get("size_exponent", 1):
        parts.append("It does not fall with size.")
    if not math.isnan((test := law.backtest).predicted):
        largest = [f"{compact(test.parameters)} parameters"] * ("size_exponent" in law.coefficients)
        largest += [f"{test.examples:,.0f} examples"] * ("data_exponent" in law.coefficients)
        parts.append(
            f"Fitted without its largest runs, it gives {test.predicted:.3f} for {' and '.join(largest)}, "
            f"where {test.observed:.3f} was measured: an error of {test.relative_error:.1%}."
        )
    if sizes and "size_exponent" not in law.coefficients:
        parts.append("One size ran, so it predicts for no other.")
    gap = " - ".join(comparisons.primary(findings.claims) or ())
    levels = {size: law.predict(size) for size in sizes if "size_exponent" in law.coefficients}
    vague = [size for size, level in levels.items() if level.high > 10 * level.value]
    for row in prediction_rows(series, [size for size in sizes if size not in vague]):
        if row["metric"] == "nll" and row["of"] in (method, gap):
            sign = "+" * (row["of"] == gap)
            figure = f"{row['value']:{sign}.3f} [{row['low']:{sign}.3f}, {row['high']:{sign}.3f}]"
            parts.append(f"At {compact(row['parameters'])}, it predicts {figure} for {row['of']}.")
    if vague:
        size = compact(min(vague))
        parts.append(f"At {size} it could be off tenfold or more. Run more sizes or seeds to predict there.")
    if levels:
        parts.append("The report's table of predictions has every method, with intervals.")
    yield " ".join(parts)


def figure(series: Series, sizes: Sequence[float]) -> Figure:
    """A panel for each method's NLL, with a line for each amount of data, or against data if one size ran."""
    methods = series.methods[:_PANELS]
    drawn, panels = pages.panels(len(methods), 3, (3.3, 2.5))
    for axes, method in zip(panels, methods, strict=True):
        law, colour = series.laws[method, "nll"], figures.colour_of(series.findings, method)
        by_size = "size_exponent" in law.coefficients
        along, across = ("parameters", "examples") if by_size else ("examples", "parameters")
        axis = figures.LogAxis(along, [*(getattr(point, along) for point in law.points), *(sizes if by_size else ())])
        x = np.geomspace(min(axis.places), max(axis.places), 25)
        levels = np.unique([getattr(point, across) for point in law.points])
        for level, shade in zip(levels[::-1], np.linspace(1, 0.35, len(levels)), strict=True):
            values, lows, highs = np.array([law.predict(**{along: each, across: level}) for each in x]).T
            own = [point for point in law.points if len(levels) == 1 or getattr(point, across) == level]
            seeds = np.array([(getattr(point, along), value) for point in own for value in point.values])
            axes.plot(x, values, color=colour, alpha=shade, linewidth=1.2)
            axes.plot(*seeds.T, "o", color=colour, alpha=shade, markersize=3)
            if len(levels) > 1:
                axes.annotate(f"{level:,.0f}", (x[0], values[0]), (-4, -2), **_LABEL)
            if shade == 1:
                axes.fill_between(x, lows, highs, color=colour, alpha=0.12, linewidth=0)
        axes.plot(getattr(law.backtest, along), law.backtest.predicted, "x", color="black", label="backtest")
        measured = np.concatenate([point.values for point in law.points])
        axes.set(title=method, ylim=(max(axes.get_ylim()[0], 0), min(axes.get_ylim()[1], 1.25 * measured.max())))
        axis.draw(axes)
    limits = np.array([axes.get_ylim() for axes in panels])
    for axes in panels:
        axes.set_ylim(limits.min(), limits.max())
    panels[0].set_ylabel("NLL, nats a token")
    pages.add_legend(drawn)
    return drawn
