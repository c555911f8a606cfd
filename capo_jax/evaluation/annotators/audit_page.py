"""The audit in words and tables, which the terminal and the page both show."""

import shlex
from collections.abc import Iterator
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.data.corpus import SAFE_REMOVAL
from capo_jax.storage import Record

_ROWS_SHOWN = 15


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


def sections(audit: Record) -> Iterator[pages.Section]:
    yield _section(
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
    yield _section(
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
    yield _section(
        "Self-consistency",
        "Between successive rounds on one item." if repeats else "Nobody labelled an item in two rounds.",
        ["annotator", "suspiciously identical", *(key.replace("_", " ") for key in keys)],
        [[name, "yes" * own["suspicious"], *(own[key] for key in keys)] for name, own in repeats],
    )
    terms = sorted(audit["interactions"]["terms"], key=lambda term: term["p_value"])
    products = [term["p_corrected"] < 0.05 for term in terms if term["trait"] and term["feature"]]
    yield _section(
        "Annotator traits and the text",
        audit["interactions"].get("declined")
        or f"{sum(products)} of {len(products)} interactions are significant at 0.05 after Holm's correction. "
        + " ".join(["Errors are clustered by item and by annotator.", *audit["interactions"]["notes"]]),
        ["outcome", "trait", "text feature", "estimate", "error", "p", "p, corrected"],
        [list(term.values()) for term in terms],
    )


def _section(title: str, note: str, header: list[str], rows: list[list[Any]]) -> pages.Section:
    """The most telling rows come first."""
    more = rows[_ROWS_SHOWN:]
    return pages.Section(title, "", note, header, rows[:_ROWS_SHOWN], f"The other {len(more)}", more)


def make_page(audit: Record) -> pages.Page:
    page = pages.Page(f"Audit of {audit['source']}")
    page.text(verdict(audit), "lead")
    for warning in audit["warnings"]:
        page.text(warning, "warning")
    with pages.plotting():
        caption = "Left: each annotator. Middle and right: removing the worst by each ranking, with 5% dashed."
        page.figure(pages.render(_figure(audit)), caption)
    for section in sections(audit):
        page.section(section)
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
