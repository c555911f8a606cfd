"""The report's figures. A method keeps its colour in all of them, and a ladder its marker."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.evaluation.evaluator import HUMAN
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.statistics import Interval
from capo_jax.storage import Record
from capo_jax.study.config import shown
from capo_jax.study.methods import METHODS
from capo_jax.study.report.ladders import Findings, Rung
from capo_jax.study.report.verdicts import BASELINES

_COLOURS = dict(zip(dict.fromkeys(["sft", "capo", "sft_continued", *METHODS]), itertools.cycle(pages.COLOURS)))
_COLOURS[HUMAN] = "black"
_MARKERS = "osD^vP*X"
_MAX_ANNOTATORS = 12


def _draw(axes: Any, x: Sequence[float], intervals: Sequence[Interval], **style: Any) -> None:
    estimates, lows, highs = np.array(intervals, float).reshape(-1, 3).T
    if not np.isnan(estimates).all():
        errors = np.maximum([estimates - lows, highs - estimates], 0)
        axes.errorbar(x, estimates, errors, markersize=4, linewidth=1.3, elinewidth=0.9, **style)


def _log_axis(axes: Any, label: str, ticks: Sequence[float] = ()) -> None:
    axes.set(xscale="log", xlabel=label)
    if 0 < len(set(ticks)) <= 5 and (np.diff(np.log(sorted(set(ticks)))) > 0.12 * np.ptp(np.log(ticks))).all():
        axes.set_xticks(sorted(set(ticks)))
    else:
        axes.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 3) if ticks and max(ticks) < 100 * min(ticks) else (1,))
        )
    axes.xaxis.set_major_formatter(lambda value, _: pages.compact(value) if label == "parameters" else f"{value:.0e}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _label(findings: Findings, text: str, ladder: str) -> str:
    return f"{text} ({ladder})" if len(findings.ladders) > 1 else text


def _sizes(findings: Findings) -> list[int]:
    return [rung.parameters for ladder in findings.ladders for rung in ladder.rungs]


def gains(findings: Findings) -> Figure:
    figure, panels = pages.panels(len(findings.compared))
    for axes, metric in zip(panels, findings.compared, strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        for ladder, marker in zip(findings.ladders, itertools.cycle(_MARKERS)):
            for baseline, shift in zip(BASELINES, (0.97, 1.03), strict=True):
                points = ladder.points(metric, "capo", baseline)
                style = {
                    "color": _COLOURS[baseline],
                    "marker": marker,
                    "label": _label(findings, f"capo - {baseline}", ladder.name),
                }
                _draw(axes, [shift * rung.parameters for rung, _ in points], [p.interval() for _, p in points], **style)
        axes.set_title(metric)
        _log_axis(axes, "parameters", _sizes(findings))
    panels[0].set_ylabel("CAPO minus baseline")
    pages.add_legend(figure)
    return figure


def _levels(
    axes: Any, findings: Findings, metric: str, x_of: Callable[[Rung, str], float], annotator: str = EVERYONE
) -> list[float]:
    """Draws each method's line, and the human's level. Returns the x of all points."""
    placed: list[float] = []
    for ladder, marker in zip(findings.ladders, itertools.cycle(_MARKERS)):
        for method in findings.answering:
            rungs = [rung for rung in ladder.rungs if x_of(rung, method) > 0]
            style = {"color": _COLOURS[method], "marker": marker, "label": _label(findings, method, ladder.name)}
            placed += (x := [x_of(rung, method) for rung in rungs])
            _draw(axes, x, [rung.interval(metric, method, annotator) for rung in rungs], **style)
    _human_level(axes, findings, metric, annotator)
    return placed


def _human_level(axes: Any, findings: Findings, metric: str, annotator: str = EVERYONE) -> None:
    for level in {ladder.rungs[0].interval(metric, HUMAN, annotator).estimate for ladder in findings.ladders}:
        if not math.isnan(level):
            axes.axhline(level, color=_COLOURS[HUMAN], linestyle="--", linewidth=1, label=HUMAN)


def metrics_against(findings: Findings, metrics: Sequence[str], flops: bool) -> Figure:
    figure, panels = pages.panels(len(metrics), size=(2.9, 2.0))
    for axes, metric in zip(panels, metrics, strict=True):
        placed = _levels(axes, findings, metric, Rung.flops if flops else lambda rung, _: rung.parameters)
        axes.set_title(metric)
        _log_axis(axes, "training FLOPs" if flops else "parameters", placed)
    pages.add_legend(figure)
    return figure


def annotators(findings: Findings) -> Figure:
    found = {name for ladder in findings.ladders for rung in ladder.rungs for name in rung.scores.annotator}
    names = sorted(found - {EVERYONE})[:_MAX_ANNOTATORS]
    shown_panels = [
        (metric, name)
        for start in range(0, len(names), 4)
        for metric in (findings.main_metric, "nll")
        for name in names[start : start + 4]
    ]
    figure, panels = pages.panels(len(shown_panels), columns=max(2, min(4, len(names))), size=(2.9, 2.1))
    for axes, (metric, name) in zip(panels, shown_panels, strict=True):
        _log_axis(axes, "parameters", _levels(axes, findings, metric, lambda rung, _: rung.parameters, name))
        axes.set_title(f"{name}: {metric}")
    pages.add_legend(figure)
    return figure


def trade_off(findings: Findings) -> Figure:
    figure, (axes,) = pages.panels(1, size=(6.5, 3.6))
    for ladder, marker in zip(findings.ladders, itertools.cycle(_MARKERS)):
        for rung, rise in zip(ladder.rungs, itertools.cycle((4, -9))):  # Neighbours' labels take turns.
            for method in findings.answering:
                nll, attribution = rung.interval("nll", method).estimate, rung.interval("attribution", method)
                if not math.isnan(nll):
                    style = {
                        "color": _COLOURS[method],
                        "marker": marker,
                        "label": _label(findings, method, ladder.name),
                    }
                    _draw(axes, [nll], [attribution], linestyle="none", **style)
                    if method in ("sft", "capo"):
                        place = {
                            "xytext": (4, rise),
                            "textcoords": "offset points",
                            "fontsize": 7,
                            "color": _COLOURS[method],
                        }
                        axes.annotate(pages.compact(rung.parameters), (nll, attribution.estimate), **place)
    _human_level(axes, findings, "attribution")
    axes.set(xlabel="held-out NLL, nats a token", ylabel="attribution")
    pages.add_legend(figure)
    return figure


def curves(histories: Mapping[str, Mapping[str, Sequence[Sequence[Record]]]]) -> Figure:
    """`histories` is by method, then cell, with one curve for each annotator."""
    cells = list(dict.fromkeys(cell for own in histories.values() for cell in own))
    colours = dict(zip(cells, itertools.cycle(pages.COLOURS)))
    shown_panels = list(itertools.product(("loss", "dev_nll"), histories))
    figure, panels = pages.panels(len(shown_panels), columns=max(2, len(histories)), size=(3.2, 2.2))
    for axes, (metric, method) in zip(panels, shown_panels, strict=True):
        for cell, own in histories[method].items():
            for points in own:
                steps, values = np.array([(p["step"], p[metric]) for p in points if metric in p]).reshape(-1, 2).T
                window = np.ones(max(1, len(steps) // 30))
                if len(steps):
                    steps, values = (np.convolve(series, window / len(window), "valid") for series in (steps, values))
                    marker = "." if len(steps) < 20 else None
                    axes.plot(steps, values, color=colours[cell], linewidth=0.8, marker=marker, label=cell)
        axes.set(title=f"{method}: {metric}", xlabel="step")
    pages.add_legend(figure)
    return figure


def ablation(findings: Findings, key: str, rungs: Mapping[str, Mapping[Any, Rung]]) -> Figure:
    """`rungs` is by the other settings, then by the value of `key`."""
    values = sorted({value for own in rungs.values() for value in own})
    figure, panels = pages.panels(len(findings.compared))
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
                    color=_COLOURS[method],
                    marker=marker,
                    label=label,
                )
        _human_level(axes, findings, metric)
        axes.set(title=metric, xlabel=key)
        axes.set_xticks(range(len(values)), map(shown, values), rotation=20 if isinstance(values[0], str) else 0)
    pages.add_legend(figure)
    return figure
