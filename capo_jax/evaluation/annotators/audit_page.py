"""The audit in words and tables, which the terminal and the page both show."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from matplotlib import ticker
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.data.corpus import SAFE_REMOVAL
from capo_jax.storage import Record


class Section(NamedTuple):
    title: str
    text: str
    header: list[str]
    rows: list[list[Any]]  # The most telling first.


def verdict(audit: Record) -> str:
    flagged, count = audit["fixed_response"], len(audit["annotators"])
    if not flagged:
        return f"No annotator of {count} shows fixed response."
    flag = shlex.quote(
        f"--config.data.exclude={flagged if any(',' in name for name in flagged) else ','.join(flagged)}"
    )
    return (
        f"{len(flagged)} of {count} annotators give answers that do not depend on the item. "
        f"Nobody has been removed. To leave them out, add {flag}"
    )


def sections(audit: Record) -> Iterator[Section]:
    yield Section(
        "Fixed response",
        "The score is the probability that an annotator's answers do not depend on the item. A low kappa with a low "
        "score is dissent, which is no fault.",
        ["annotator", "fixed", "score", "items", "top label share", "kappa", "rank by kappa"],
        [
            [name, "yes" * (name in audit["fixed_response"])]
            + [own[key] for key in ("fixed_response_score", "items", "top_label_share", "kappa", "kappa_rank")]
            for name, own in audit["annotators"].items()
        ],
    )
    yield Section(
        "What removal does",
        "Distortion is the mean total variation between an item's label distribution before and after. Falling entropy "
        "is disagreement lost.",
        [
            "removed",
            "share",
            *(f"{what}, by {how}" for what in ("distortion", "entropy") for how in ("score", "kappa")),
        ],
        [
            [ours["removed"], ours["share"], ours["distortion"], usual["distortion"], ours["entropy"], usual["entropy"]]
            for ours, usual in zip(*audit["removal"].values(), strict=True)
        ],
    )
    repeats = sorted(
        audit["self_consistency"].items(), key=lambda pair: (not pair[1]["suspicious"], pair[1]["agreement"])
    )
    keys = ["repeats", "agreement", "drift", "drift_p_value", "identical_explanations"]
    yield Section(
        "Self-consistency",
        "Between successive rounds on one item." if repeats else "Nobody labelled an item in two rounds.",
        ["annotator", "suspiciously identical", *(key.replace("_", " ") for key in keys)],
        [[name, "yes" * own["suspicious"], *(own[key] for key in keys)] for name, own in repeats],
    )
    terms = sorted(audit["interactions"]["terms"], key=lambda term: term["p_value"])
    products = [term["p_corrected"] < 0.05 for term in terms if term["trait"] and term["feature"]]
    yield Section(
        "Annotator traits and the text",
        audit["interactions"].get("declined")
        or f"{sum(products)} of {len(products)} interactions are significant at 0.05 after Holm's correction. "
        + " ".join(["Errors are clustered by item and by annotator.", *audit["interactions"]["notes"]]),
        ["outcome", "trait", "text feature", "estimate", "error", "p", "p, corrected"],
        [list(term.values()) for term in terms],
    )


def make_page(audit: Record) -> pages.Page:
    page = pages.Page(f"Audit of {audit['source']}")
    page.text(verdict(audit), "lead")
    for warning in audit["warnings"]:
        page.text(warning, "warning")
    with pages.plotting():
        caption = "Left: each annotator. Middle and right: removing the worst by each ranking, with 5% dashed."
        page.figure(pages.render(_figure(audit)), caption)
    for title, text, header, rows in sections(audit):
        page.heading(title)
        page.text(text)
        if rows:
            page.table(header, rows[:15])
        if len(rows) > 15:
            page.table(header, rows[15:], folded=f"The other {len(rows) - 15}")
    return page


def _figure(audit: Record) -> Figure:
    figure, (people, *curves) = pages.panels(3, size=(3.3, 2.7))
    for is_fixed, colour, label in (False, "#7f7f7f", "not flagged"), (True, pages.COLOURS[0], "flagged"):
        own = [each for name, each in audit["annotators"].items() if (name in audit["fixed_response"]) == is_fixed]
        points = [each["kappa"] for each in own], [each["fixed_response_score"] for each in own]
        people.scatter(*points, s=14, alpha=0.6, linewidths=0, color=colour, label=label)
    people.set(xlabel="kappa with the others", ylabel="fixed-response score", ylim=(-0.04, 1.04))
    for axes, key in zip(curves, ("distortion", "entropy"), strict=True):
        for name, curve in audit["removal"].items():
            points = [each["share"] for each in curve], [each[key] for each in curve]
            axes.plot(*points, "o-", markersize=3, label=f"removed by {name.replace('_', ' ')}")
        axes.axvline(SAFE_REMOVAL, color="black", linestyle="--", linewidth=0.8)
        axes.set(xlabel="annotators removed", ylabel=f"{key} of items' labels")
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    pages.add_legend(figure)
    return figure
