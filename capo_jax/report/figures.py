"""The report's figures. A method keeps its colour in all of them, and a ladder its marker."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from capo_jax import pages
from capo_jax.console import compact
from capo_jax.data import crowds
from capo_jax.evaluation.item_scores import EVERYONE, HUMAN
from capo_jax.evaluation.statistics.intervals import Interval
from capo_jax.methods.table import METHODS
from capo_jax.report.ladders import AMOUNT_KEYS, Findings, Rung, shown_amount
from capo_jax.settings.config import shown

_MARKERS = "osD^vP*X"
_STUDY = ("sft", "capo", "sft_continued", "sft_matched", "sft_extrapolated")


def palette(methods: Sequence[str]) -> dict[str, str]:
    """The main study's methods have the same colours in every report, and the others share out the rest."""
    fixed = {method: colour for method, colour in zip(_STUDY, pages.COLOURS, strict=False) if method in methods}
    free = itertools.cycle(colour for colour in pages.COLOURS if colour not in fixed.values())
    return {HUMAN: "black"} | {method: fixed.get(method) or next(free) for method in methods}


def colour_of(findings: Findings, method: str) -> str:
    return palette([*findings.answering, *(name for name in findings.methods if not METHODS[name].answers)])[method]


def _draw(axes: Any, x: ArrayLike, intervals: Sequence[Interval], **style: Any) -> None:
    estimates, lows, highs = np.array(intervals, float).reshape(-1, 3).T
    if not np.isnan(estimates).all():
        # One broken line holds all the bars, since `errorbar` is slow and a report has hundreds of series.
        bars = np.stack([lows, highs, np.full_like(lows, np.nan)], axis=1).ravel()
        axes.add_line(Line2D(np.repeat(x, 3), bars, color=style["color"], linewidth=0.9))
        axes.plot(x, estimates, markersize=4, linewidth=1.3, **style)


@dataclasses.dataclass(frozen=True)
class LogAxis:
    """An x axis that has room for all `places`, and for series that stand side by side at each."""

    label: str
    places: Sequence[float]

    @classmethod
    def of_sizes(cls, findings: Findings) -> Self:
        return cls("parameters", [rung.parameters for rung in findings.rungs])

    @property
    def span(self) -> float:
        """The ratio of its ends."""
        return max((max(self.places) / min(self.places)) ** 1.25, 1.5)

    def dodged(self, x: Sequence[float], series: int, count: int) -> np.ndarray:
        gap = min(0.018, 0.16 / count)  # A share of the axis, whose margins are a tenth each.
        return np.array(x) * self.span ** (gap * (series - (count - 1) / 2))

    def draw(self, axes: Any) -> None:
        ticks, middle = sorted(set(self.places)), math.sqrt(min(self.places)) * math.sqrt(max(self.places))
        axes.set(xscale="log", xlabel=self.label, xlim=(middle / self.span**0.5, middle * self.span**0.5))
        if len(ticks) <= 5 and (np.diff(np.log(ticks)) > 0.15 * math.log(self.span)).all():
            axes.set_xticks(ticks)
        else:
            steps = (1, 1.5, 2, 3, 5, 7) if self.span < 5 else (1, 3) if self.span < 300 else (1,)
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps))
        is_size = self.label == "parameters"
        axes.xaxis.set_major_formatter(lambda value, _: compact(value) if is_size else f"{value:.2g}")
        axes.xaxis.set_minor_locator(ticker.NullLocator())


def _legend(figure: Figure, findings: Findings, colours: Mapping[str, str]) -> None:
    """Names each colour once, and each marker once."""
    for label, colour in colours.items():
        figure.axes[0].plot([], [], color=colour, label=label)
    for ladder, marker in zip(findings.ladders if len(findings.ladders) > 1 else [], itertools.cycle(_MARKERS)):
        figure.axes[0].plot([], [], marker, color="black", markersize=4, label=ladder.name)
    pages.add_legend(figure)


def _colours(findings: Findings, methods: Collection[str]) -> dict[str, str]:
    return {method: colour_of(findings, method) for method in METHODS if method in methods}


def gains(findings: Findings, compared: Mapping[str, Sequence[tuple[str, str]]]) -> Figure:
    """A panel for each metric, with each of its (method, control) pairs."""
    (figure, panels), sizes = pages.panels(len(compared), 3, (3.3, 2.3)), LogAxis.of_sizes(findings)
    methods = list(dict.fromkeys(method for method, _ in findings.claims))
    dashes, styles = dict(zip(methods, itertools.cycle(("-", "--", ":", "-.")))), {}
    for axes, (metric, pairs) in zip(panels, compared.items(), strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        for ladder, marker in zip(findings.ladders, itertools.cycle(_MARKERS)):
            for series, (method, baseline) in enumerate(pairs):
                if points := ladder.points(metric, method, baseline):
                    x = sizes.dodged([rung.parameters for rung, _ in points], series, len(pairs))
                    style = {"color": colour_of(findings, baseline), "linestyle": dashes[method]}
                    style |= {"marker": marker, "fillstyle": "full" if method == methods[0] else "none"}
                    _draw(axes, x, [point.interval() for _, point in points], **style)
                    styles[f"{method} - {baseline}"] = style
        axes.set_title(f"{metric} (lower is better)" if findings.results.better(metric) == "lower" else metric)
        sizes.draw(axes)
    panels[0].set_ylabel("difference")
    for label, style in styles.items():
        panels[0].plot([], [], label=label, markersize=4, **style | {"marker": "o"})
    _legend(figure, findings, {})
    return figure


def _levels(axes: Any, findings: Findings, metric: str, flops: bool = False, annotator: str = EVERYONE) -> set[str]:
    """Draws each method's line against size or FLOPs, and the human's level. Returns the methods that it drew."""
    rungs = findings.rungs
    x_of = Rung.flops if flops else lambda rung, _: rung.parameters
    methods = [method for method in findings.answering if any(x_of(rung, method) > 0 for rung in rungs)]
    places = [x for method in methods for rung in rungs if (x := x_of(rung, method)) > 0]
    axis = LogAxis("training FLOPs" if flops else "parameters", places)
    drawn = set()
    for ladder, marker in zip(findings.ladders, itertools.cycle(_MARKERS)):
        for series, method in enumerate(methods):
            own = [rung for rung in ladder.rungs if x_of(rung, method) > 0]
            x = axis.dodged([x_of(rung, method) for rung in own], series, len(methods))
            intervals = [rung.interval(metric, method, annotator) for rung in own]
            _draw(axes, x, intervals, color=colour_of(findings, method), marker=marker)
            drawn |= {method for interval in intervals if not math.isnan(interval.estimate)}
    _human_level(axes, findings, metric, annotator)
    axis.draw(axes)
    return drawn


def _human_level(axes: Any, findings: Findings, metric: str, annotator: str = EVERYONE) -> None:
    for level in {ladder.rungs[0].interval(metric, HUMAN, annotator).estimate for ladder in findings.ladders}:
        if not math.isnan(level):
            axes.axhline(level, color=colour_of(findings, HUMAN), linestyle="--", linewidth=1, label=HUMAN)


def metrics_against(findings: Findings, metrics: Sequence[str], flops: bool) -> Figure:
    figure, panels = pages.panels(len(metrics), size=(2.9, 2.0))
    drawn: set[str] = set()
    for axes, metric in zip(panels, metrics, strict=True):
        drawn |= _levels(axes, findings, metric, flops)
        axes.set_title(metric)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(4))
    _legend(figure, findings, _colours(findings, drawn))
    return figure


def annotators(findings: Findings) -> Figure:
    found = {name for rung in findings.rungs for name in rung.scores.annotator.unique()}
    names = sorted(found - {EVERYONE})[: crowds.CROWD]
    shown_panels = [
        (metric, name)
        for start in range(0, len(names), 4)
        for metric in dict.fromkeys([findings.main_metric, "nll"])
        for name in names[start : start + 4]
    ]
    figure, panels = pages.panels(len(shown_panels), columns=max(2, min(4, len(names))), size=(2.9, 2.1))
    drawn: set[str] = set()
    for axes, (metric, name) in zip(panels, shown_panels, strict=True):
        drawn |= _levels(axes, findings, metric, annotator=name)
        axes.set_title(f"{name}: {metric}")
    _legend(figure, findings, _colours(findings, drawn))
    return figure


def trade_off(findings: Findings) -> Figure:
    """Of trained methods. An untrained model's NLL is so much higher that it would hide their differences."""
    figure, (axes,) = pages.panels(1, size=(6.5, 3.6))
    methods = [m for m in findings.answering if any(r.flops(m) > 0 for r in findings.rungs)]
    for ladder, marker in zip(findings.ladders, itertools.cycle(_MARKERS)):
        for rung, rise in zip(ladder.rungs, itertools.cycle((4, -9))):  # Neighbours' labels take turns.
            for method in methods:
                nll, attribution = rung.interval("nll", method).estimate, rung.interval("attribution", method)
                _draw(axes, [nll], [attribution], linestyle="none", color=colour_of(findings, method), marker=marker)
                if (METHODS[method].controls or method in dict(findings.claims).values()) and not math.isnan(nll):
                    style = {"textcoords": "offset points", "fontsize": 7, "color": colour_of(findings, method)}
                    axes.annotate(compact(rung.parameters), (nll, attribution.estimate), (4, rise), **style)
    _human_level(axes, findings, "attribution")
    axes.set(xlabel="held-out NLL, nats a token", ylabel="attribution")
    _legend(figure, findings, _colours(findings, methods))
    return figure


def temperatures(findings: Findings) -> Figure:
    """A panel for each model. A baseline that has no curve is a ring."""
    curves = [
        (rung, {m: found for m in findings.answering if (found := list(rung.curve(m)))}) for rung in findings.rungs
    ]
    curves = [(rung, own) for rung, own in curves if own]
    figure, panels = pages.panels(len(curves), columns=3, size=(3.6, 3.0))
    for axes, (rung, own) in zip(panels, curves, strict=True):
        for method, points in own.items():
            _, nlls, attributions = zip(*points, strict=True)
            _draw(axes, nlls, attributions, color=colour_of(findings, method), marker="o", label=method)
            for temperature, nll, attribution in points if METHODS[method].controls or len(own) == 1 else ():
                style = {"textcoords": "offset points", "fontsize": 7, "color": colour_of(findings, method)}
                axes.annotate(f"T={temperature:g}", (nll, attribution.estimate), (4, -9), **style)
        for method in (name for name in findings.answering if METHODS[name].matches and name not in own):
            point = (rung.interval(metric, method).estimate for metric in ("nll", "attribution"))
            axes.plot(
                *point, "o", color=colour_of(findings, method), markersize=8, markerfacecolor="none", label=method
            )
        axes.axhline(
            rung.interval("attribution", HUMAN).estimate, color="black", linestyle="--", linewidth=1, label=HUMAN
        )
        axes.set(title=rung.model, xlabel="held-out NLL, nats a token", ylabel="attribution")
    pages.add_legend(figure)
    return figure


def ablation(findings: Findings, key: str, rungs: Mapping[str, Mapping[Any, Rung]]) -> Figure:
    """`rungs` is by the other settings, then by the value of `key`."""
    by_value = {value: rung for own in rungs.values() for value, rung in own.items()}
    values = sorted(by_value)
    name, ticks = key, list(map(shown, values))
    if key in AMOUNT_KEYS and not any(math.isnan(rung.examples) for rung in by_value.values()):
        name, values = "examples (tokens) of an annotator", sorted(values, key=lambda value: by_value[value].examples)
        amounts = (shown_amount(by_value[value].examples, by_value[value].tokens) for value in values)
        ticks = [amount.replace(" examples", "\n").replace(" tokens", "") for amount in amounts]
    figure, panels = pages.panels(len(findings.compared), 3, (3.3, 2.3))
    for axes, metric in zip(panels, findings.compared, strict=True):
        for (others, own), marker in zip(rungs.items(), itertools.cycle(_MARKERS)):
            present = [value for value in values if value in own]
            for method in findings.answering:
                label = f"{method} ({others})" if len(rungs) > 1 else method
                intervals = [own[value].interval(metric, method) for value in present]
                _draw(
                    axes,
                    list(map(values.index, present)),
                    intervals,
                    color=colour_of(findings, method),
                    marker=marker,
                    label=label,
                )
        _human_level(axes, findings, metric)
        axes.set(title=metric, xlabel=name)
        axes.set_xticks(range(len(values)), ticks, rotation=20 if isinstance(values[0], str) else 0)
    pages.add_legend(figure)
    return figure
