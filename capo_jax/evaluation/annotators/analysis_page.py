"""The page of `capo analyze`."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from capo_jax import pages


def verdict(analysis: dict[str, Any]) -> str:
    accuracy, p_value = analysis["attribution"]["raw"], analysis["p_value"]["raw"]["1"]
    size = "20" if "20" in accuracy else list(accuracy)[-1]
    count = len(analysis["annotators"])
    opening = "The annotators can be told apart" if p_value <= 0.05 else "There is no detectable annotator signal"
    return (
        f"{opening} in their explanations: one explanation names its author {accuracy['1']:.0%} of the time, and "
        f"the mean of {size} does so {accuracy[size]:.0%} of the time. Chance is {analysis['chance']:.0%} "
        f"(permutation test of single explanations, p = {p_value:.3f})."
        + f" These are the {count} who wrote most, of {analysis['crowd']:,}."
        * (count < analysis["crowd"])
    )


def make_page(analysis: dict[str, Any]) -> pages.Page:
    names, variance, characters = analysis["annotators"], analysis["variance"], analysis["characters"]
    page = pages.Page(f"Annotators of {analysis['source']}")
    page.text(verdict(analysis), "lead")
    with pages.plotting():
        page.heading("Who wrote it?")
        caption = "Logistic regression on sentence embeddings, fitted on train and scored on test. "
        page.figure(
            pages.render(_attribution(analysis)), caption + "Residual embeddings have the item's mean taken off."
        )
        page.text(
            f"Items account for {variance['item']:.1%} of the variance of the embeddings, and annotators for "
            f"{variance['annotator']:.1%}. A character n-gram classifier names the author of "
            f"{characters['as_typed']:.0%} of single explanations, and of {characters['plain']:.0%} without case and "
            "punctuation."
        )
        parts = [(part, space) for space in ("raw", "residual") for part in ("attribution", "shuffled", "p_value")]
        header = ["group size", *(f"{space}: {part.replace('_', ' ')}" for part, space in parts)]
        rows = [
            [int(size), *(analysis[part][space][size] for part, space in parts)]
            for size in analysis["attribution"]["raw"]
        ]
        page.table(header, rows, folded="The figures, with the permutation test")

        page.heading("Labels")
        caption = (
            f"On train. Krippendorff's alpha is {analysis['alpha']:.3f}. Agreement uses each annotator's first label."
        )
        page.figure(pages.render(_labels(analysis)), caption)

        page.heading("Style")
        for warning in analysis["warnings"]:
            page.text(warning)
        features = analysis["style"][names[0]]
        figure, axes = pages.panels(len(features), columns=3, size=(2.8, 0.8 + 0.22 * len(names)))
        for panel, feature in zip(axes, features, strict=True):
            panel.barh(names[::-1], [analysis["style"][name][feature] for name in names[::-1]])
            panel.set_title(feature.replace("_", " "))
        page.figure(pages.render(figure), "Means over training explanations. All but the first are for each word.")

    page.heading("Most telling phrases")
    page.table(
        ["annotator", "phrases, the most telling first"], ([n, " · ".join(analysis["phrases"][n])] for n in names)
    )
    return page


def _attribution(analysis: dict[str, Any]) -> Figure:
    figure, (axes,) = pages.panels(1, size=(6.5, 3.0))
    sizes = [int(size) for size in analysis["attribution"]["raw"]]
    for space, colour in zip(("raw", "residual"), pages.COLOURS, strict=False):
        axes.plot(sizes, analysis["attribution"][space].values(), "o-", color=colour, label=space)
        axes.plot(sizes, analysis["shuffled"][space].values(), "--", color=colour, label=f"{space}, authors shuffled")
    axes.set(xscale="log", ylim=(0, 1.03), xlabel="explanations averaged", ylabel="accuracy")
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    pages.add_legend(figure)
    return figure


def _labels(analysis: dict[str, Any]) -> Figure:
    names = analysis["annotators"]
    figure, (bars, grid) = pages.panels(2, size=(4.2, max(2.6, 0.35 * len(names))))
    labels = list(analysis["labels"][names[0]])
    left = np.zeros(len(names))
    for label, colour in zip(labels, matplotlib.colormaps["viridis"](np.linspace(0, 0.95, len(labels))), strict=True):
        shares = np.array([analysis["labels"][name][label] for name in names])
        bars.barh(names, shares, left=left, color=colour, label=label, edgecolor="white", linewidth=0.5)
        left += shares
    bars.invert_yaxis()
    bars.set(title="share of each label", xlim=(0, 1))

    grid.imshow(analysis["kappa"], vmin=0, vmax=1, cmap="Blues")
    grid.set(
        title="Cohen's kappa", xticks=range(len(names)), yticks=range(len(names)), xticklabels=names, yticklabels=names
    )
    is_legible = len(names) <= 10
    grid.tick_params(axis="x", labelrotation=0 if is_legible else 90)
    for (row, column), kappa in np.ndenumerate(analysis["kappa"]) if is_legible else ():
        grid.text(column, row, f"{kappa:.2f}", ha="center", va="center", color="white" if kappa > 0.6 else "black")
    pages.add_legend(figure)
    return figure
