"""The report's sections that read a cell's steps: training curves, and generations."""

import itertools
from collections.abc import Iterator

import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.data import crowds
from capo_jax.report.ladders import Findings
from capo_jax.report.writer import Writer
from capo_jax.settings.config import shown
from capo_jax.storage import Record
from capo_jax.workdir import details
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import REPLICATE_KEYS

CELLS_SHOWN = 10

_CURVES = {"loss": "loss", "dev_nll": "dev NLL", "rewards/margins": "reward margin", "grad_norm": "gradient norm"}
_ITEMS_SHOWN, _UNPARSED_SHOWN = 5, 3


def _cells(findings: Findings) -> Iterator[tuple[str, Cell]]:
    """One cell of each setting, with its title."""
    for cell in (cells[0] for cells in findings.shown[:CELLS_SHOWN]):
        title = " ".join(f"{key}={shown(value)}" for key, value in cell.varied.items() if key not in REPLICATE_KEYS)
        yield title.replace("model.name=", "") or cell.settings["model.name"], cell


def curves(writer: Writer, findings: Findings) -> None:
    frames = {title: pd.DataFrame(details.curves(cell, len(pages.COLOURS))) for title, cell in _cells(findings)}
    for number, (title, frame) in enumerate(own for own in frames.items() if len(own[1])):
        if number == 0:
            writer.page.heading(f"{findings.name}: training")
            writer.page.text(f"Smoothed, for one seed and up to {len(pages.COLOURS)} annotators of each method.")
        writer.page.figure(pages.render(curves_figure(frame)), title, folded=number > 0)


def curves_figure(frame: pd.DataFrame) -> Figure:
    """A panel for each figure. A colour is an annotator, and a method's steps follow those of the one before it."""
    metrics = [name for name in _CURVES if name in frame]
    figure, panels = pages.panels(len(metrics), columns=2, size=(5.2, 2.3))
    colours = dict(zip(frame.annotator.unique(), itertools.cycle(pages.COLOURS)))
    for axes, metric in zip(panels, metrics, strict=True):
        methods = frame.dropna(subset=metric).groupby("method", sort=False)
        for place, (_, rows) in enumerate(methods):
            for annotator, own in rows.groupby("annotator", sort=False):
                values = own[metric].rolling(max(1, len(own) // 30), min_periods=1).mean()
                style = {"color": colours[annotator], "linewidth": 0.8, "marker": "." if len(own) < 20 else None}
                axes.plot(place + 0.9 * own.step / max(rows.step.max(), 1), values, label=annotator, **style)
        names = [f"{method}\n{rows.step.max():,} steps" for method, rows in methods]
        axes.set_xticks([place + 0.45 for place in range(len(names))], names, fontsize=8)
        axes.set_title(_CURVES[metric])
        if metric in ("loss", "grad_norm") and frame[metric].min() > 0:  # Their first steps would flatten the rest.
            axes.set_yscale("log")
            axes.yaxis.set(major_formatter="{x:g}", minor_locator=ticker.NullLocator())
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.tick_params(axis="x", length=0)
    pages.add_legend(figure)
    return figure


def generations(writer: Writer, findings: Findings) -> None:
    cells = _cells(findings) if "parse_rate" in findings.metrics else ()
    if rows := [row for title, cell in cells for row in _generation_rows(title, cell, findings.split)]:
        writer.page.heading(f"{findings.name}: generations")
        writer.page.text(
            f"The first sample for each of the first {_ITEMS_SHOWN} items, and up to {_UNPARSED_SHOWN} more of each "
            "method that did not parse. They are model-labelled. In Python, open_run(FOLDER).generations has all."
        )
        writer.table("generations", rows, filters=("size", "annotator", "method", "parsed"))


def _generation_rows(title: str, cell: Cell, split: str) -> Iterator[Record]:
    frame = pd.DataFrame(row for row in details.generations(cell) if row["split"] == split)
    if frame.empty:
        return
    frame = frame[frame.annotator.isin(frame.annotator.unique()[: crowds.CROWD])]
    samples = frame[frame["sample"] <= 1].drop_duplicates(["method", "annotator", "item"], keep="last")
    is_first = frame.index.isin(samples.index) & frame["item"].isin(frame["item"].unique()[:_ITEMS_SHOWN])
    unparsed = frame[~frame.parsed & ~is_first].groupby("method").head(_UNPARSED_SHOWN)
    for row in pd.concat([frame[is_first].sort_values(["item", "annotator"], kind="stable"), unparsed]).itertuples():
        yield {
            "size": title,
            "annotator": row.annotator,
            "method": row.method,
            "item": row.inputs,
            "human": f"[{row.human_label}] {row.human_explanation}",
            "model": f"[{row.label}] {row.explanation}" if row.parsed else row.text,
            "parsed": "yes" if row.parsed else "no",
        }
