"""A crowd in a few rows: the gain of its annotators, in bands by how much they wrote."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.evaluation.statistics.intervals import ScoreTable
from capo_jax.report import gains
from capo_jax.storage import Record

_BANDS = 4


def items_labelled(receipt: Record) -> dict[str, int]:
    """By target, in training."""
    about, items = receipt["annotators"], receipt["splits"]["train"]["items"]
    return {name: round(about["coverage"][name] * items) for name in about["targets"]}


def band_rows(
    scores: pd.DataFrame, written: Mapping[str, int], pairs: Sequence[tuple[str, str]], metrics: Sequence[str]
) -> Iterator[Record]:
    """Bands hold about equally many annotators. `scores` has a column `seed`."""
    counts = pd.Series({name: written[name] for name in scores.annotator.unique() if name in written})
    edges = counts.quantile(np.arange(1, _BANDS) / _BANDS, interpolation="lower")
    for _, band in counts.groupby(np.searchsorted(edges, counts)):
        own = scores[scores.annotator.isin(band.index)]
        span = "-".join(map(str, sorted({band.min(), band.max()})))
        for (method, baseline, metric), found in ScoreTable(own, metrics=metrics).each(pairs):
            scored = own.dropna(subset=metric)
            both = set(scored.annotator[scored.method == method]) & set(scored.annotator[scored.method == baseline])
            place = {"items labelled": span, "median": float(band.median()), "annotators": len(both)}
            yield place | {"comparison": f"{method} - {baseline}", "metric": metric} | gains.columns(found)


def figure(rows: list[Record]) -> Figure:
    frame = pd.DataFrame(rows)
    drawn, panels = pages.panels(frame.metric.nunique(), size=(3.3, 2.5))
    colours = dict(zip(frame.comparison.unique(), pages.COLOURS, strict=False))
    for axes, (metric, own) in zip(panels, frame.groupby("metric", sort=False), strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        for index, (name, line) in enumerate(own.groupby("comparison", sort=False)):
            errors = np.maximum([line.estimate - line.low, line.high - line.estimate], 0)
            style = {"marker": "o", "markersize": 4, "color": colours.get(name), "label": name}
            axes.errorbar(line["median"] * 1.03**index, line.estimate, errors, **style)
        axes.set(title=metric, xscale="log", xlabel="training items that an annotator labelled")
        axes.set_xticks(own["median"].unique(), own["items labelled"].unique())
        axes.minorticks_off()
    panels[0].set_ylabel("difference")
    pages.add_legend(drawn)
    return drawn
