"""What tuning tried and chose, from tuning.csv."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.console import compact
from capo_jax.report.figures import LogAxis
from capo_jax.report.ladders import Ladder
from capo_jax.storage import Record

_WORST_SHOWN = 1.25  # Times the highest winner's loss. A trial that blew up would flatten all the others.


def trials(tuning: pd.DataFrame, ladder: Ladder) -> pd.DataFrame:
    """The rows of each size's first tuned cell, with `model` and `parameters`. `value` is NaN for no result."""
    firsts = {min(own): rung for rung in ladder.rungs if (own := rung.cells & set(tuning.get("cell", ())))}
    if not firsts:
        return pd.DataFrame()
    rows = tuning[tuning.cell.isin(firsts)]
    return rows.assign(
        model=[firsts[number].model for number in rows.cell],
        parameters=[firsts[number].parameters for number in rows.cell],
        value=pd.to_numeric(rows.value, errors="coerce").replace([np.inf, -np.inf], np.nan),
        chosen=rows.chosen.astype(str).str.lower().isin(["true", "1", "1.0"]),
    ).sort_values("parameters", kind="stable")


def choice_rows(rows: pd.DataFrame, ladder: Ladder) -> Iterator[Record]:
    for (model, method, key), own in rows.groupby(["model", "method", "key"], sort=False):
        settings = pd.to_numeric(own.setting, errors="coerce")
        for index in np.flatnonzero(own.chosen):
            best = settings.iloc[index]
            yield {
                "ladder": ladder.name,
                "model": model,
                "method": method,
                "key": key,
                "setting": str(own.setting.iloc[index]) if np.isnan(best) else f"{best:g}",
                "dev loss": float(own.value.iloc[index]),
                "trials": len(own),
                "on the edge": "yes" if best and best in (settings.min(), settings.max()) else "no",
            }


def figure(rows: pd.DataFrame) -> Figure:
    """Two panels for each method's key: dev loss against it, and its best value against size."""
    groups, sizes = rows.groupby(["method", "key"], sort=False), sorted(rows.parameters.unique())
    drawn, panels = pages.panels(2 * len(groups), 4 if len(groups) > 1 else 2, (3.0, 2.4))
    colours = dict(zip(sizes, matplotlib.colormaps["viridis"](np.linspace(0.85, 0, len(sizes))), strict=True))
    for ((method, key), own), losses, best in zip(groups, panels[::2], panels[1::2], strict=True):
        numbers = pd.to_numeric(own.setting, errors="coerce")
        own = own.assign(setting=own.setting.astype(str) if numbers.isna().any() else numbers)
        _draw_losses(losses, own, colours)
        losses.set(title=method, xlabel=key, ylabel="dev loss")
        winners = own[own.chosen]
        best.plot(winners.parameters, winners.setting, color="black", linewidth=1)
        best.scatter(winners.parameters, winners.setting, 24, [colours[size] for size in winners.parameters], zorder=3)
        best.set(title=method, ylabel=f"best {key.rpartition('.')[2]}")
        LogAxis("parameters", sizes).draw(best)
        if (numbers > 0).all():
            losses.set_xscale("log")
            best.set(yscale="log", ylim=(numbers.min() / 1.3, numbers.max() * 1.3))
            for axis in (losses.xaxis, best.yaxis):
                tried = np.unique(numbers)
                axis.set_ticks(tried[:: -(-len(tried) // 5)])
                axis.set_major_formatter(lambda value, _: f"{value:.2g}")
                axis.set_ticks([], minor=True)
    pages.add_legend(drawn)
    return drawn


def _draw_losses(axes: Any, rows: pd.DataFrame, colours: dict[int, Any]) -> None:
    """A line joins each setting's best trial. Those with no loss to show are crosses along the top."""
    rows = rows.assign(value=rows.value.mask(rows.value > _WORST_SHOWN * rows.value[rows.chosen].abs().max()))
    for place, (size, own) in enumerate(rows.groupby("parameters")):
        style, line = {"color": colours[size]}, own.groupby("setting").value.min().dropna()
        axes.plot(line.index, line, linewidth=1.2, label=compact(size), **style)
        axes.plot(own.setting, own.value, "o", markersize=2.5, **style)
        axes.plot(own.setting[own.chosen], own.value[own.chosen], "o", markersize=8, markerfacecolor="none", **style)
        lost = own.setting[own.value.isna()]
        height = np.full(len(lost), 0.98 - 0.025 * place)
        axes.plot(lost, height, "x", markersize=4, transform=axes.get_xaxis_transform(), **style)
    axes.margins(y=0.18)
