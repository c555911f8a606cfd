"""What `capo inspect` found, in sentences and tables, for the terminal and for the page."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from capo_jax import pages
from capo_jax.inspection.biases import LEAST_EFFECT
from capo_jax.pages import Section
from capo_jax.storage import Record

_RANKED = 30
_BEHAVIOURS = {
    "likelihood": "the log-likelihood of a token",
    "label": "the log-probability of the label",
    "margin": "the margin over other annotators' responses",
}


def sections(found: Record) -> Iterator[Section]:
    makers = {"biases": _biases, "influence": _influence, "alternatives": _alternatives}
    return (make(found[name], found["annotator"]) for name, make in makers.items() if name in found)


def make_page(found: Record) -> pages.Page:
    page = pages.Page(f"What {found['method']} has learnt of {found['annotator']}")
    page.text(f"{found['model']}, on {found['dataset']}. Each part is this project's own reading of a published idea.")
    for section in sections(found):
        page.section(section)
        if section.title == "Biases" and found["biases"]["tried"]:
            with pages.plotting():
                caption = "Each cue that was tried. Above the line, the model goes further than the person."
                page.figure(pages.render(_amplification(found["biases"])), caption)
    return page


def _biases(found: Record, annotator: str) -> Section:
    def row(cue: Record) -> list[Any]:
        effect, human = (_interval(cue[f"{of}effect"], cue[f"{of}low"], cue[f"{of}high"]) for of in ("", "human_"))
        amplified = "yes" if cue in found["cues"] and cue["association"] > cue["human_high"] else ""
        return [
            cue["cue"],
            cue["label"],
            effect,
            cue["items"],
            cue["p_corrected"],
            cue["association"],
            human,
            amplified,
        ]

    named = ", ".join(f"{cue['cue']!r} (towards {cue['label']})" for cue in found["cues"][:5])
    verdict = f"No cue is confirmed to move the label of {annotator}'s model more than the pooled model's."
    if named:
        verdict = (
            f"{len(found['cues'])} cue(s) move the label of {annotator}'s model more than the pooled one's: {named}."
        )
    note = (
        f"Of {found['screened']} words and topics, {found['tried']} were tried on {found['held_out_items']} held-out "
        f"items. The pooled model is {found['pooled']}. The effect is what removing the cue takes from the label's "
        f"probability, less what it takes in the pooled model. It must be detectably above {LEAST_EFFECT}, after a "
        "correction for the number tried. The two associations compare held-out items with and without the cue, "
        "for the model and for the person's own labels. A confirmed cue is amplified if the model's lies above the "
        "person's interval."
    )
    header = (
        "cue",
        "label",
        "effect",
        "items",
        "corrected p",
        "model's association",
        "person's association",
        "amplified",
    )
    unconfirmed = list(map(row, found["unconfirmed"]))
    return Section(
        "Biases", verdict, note, header, list(map(row, found["cues"])), "Tried, and not confirmed", unconfirmed
    )


def _amplification(found: Record) -> Figure:
    figure, (axes,) = pages.panels(1, size=(5.5, 3.6))
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
    for cues, colour, name in (
        (found["unconfirmed"], "#999999", "not confirmed"),
        (found["cues"], pages.COLOURS[1], "confirmed"),
    ):
        for cue in (cue for cue in cues if np.isfinite(cue["human_effect"])):
            point, margin = (cue["human_effect"], cue["association"]), cue["human_high"] - cue["human_effect"]
            axes.errorbar(*point, xerr=margin, fmt="o", markersize=4, elinewidth=0.5, color=colour, label=name)
            if name == "confirmed" or cue in cues[:3]:
                axes.annotate(cue["cue"][:24], point, (3, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="the person's association", ylabel="the model's association")
    pages.add_legend(figure)
    return figure


def _influence(found: Record, annotator: str) -> Section:
    act, against = {"drop": ("Dropping", "positive"), "upweight": ("Doubling", "negative")}[found["counterfactual"]]
    top, subject = found["annotations"][0], f"{_BEHAVIOURS[found['behaviour']]}, over {found['responses']} response(s)"
    verdict = (
        f"The behaviour is {subject} of {annotator}'s, and is now {found['value']:.3f}. {act} their annotation of item "
        f"{top['item']} would change it most: {'up' if top['change'] > 0 else 'down'}."
    )
    note = (
        f"All {len(found['annotations'])} training annotations are ranked by the size of the estimated change. "
        f"The order and the sign are what to read: the size is rough. One whose change is {against} works against the "
        "behaviour, and may be mislabelled."
    )
    rows = [
        [f"{own['change']:+#.2g}", own["item"], "\n".join(own["inputs"].values()), own["label"], own["explanation"]]
        for own in found["annotations"][:_RANKED]
    ]
    header = "change", "item", "inputs", "label", "explanation"
    return Section("Influence", verdict, note, header, rows[:10], "The next ones", rows[10:])


def _alternatives(found: Record, annotator: str) -> Section:
    models, needed = found["models"], ", ".join(map(repr, found["needed"]))
    if not models:
        verdict = f"No few words predict {annotator}'s labels on dev better than their usual shares do."
    elif len(models) == 1:
        verdict = f"One sparse model of {annotator}'s labels was found, and no other as good. It needs {needed}."
    else:
        verdict = f"{len(models)} sparse models of {annotator}'s labels are equally good on dev. "
        verdict += f"All of them need {needed}." if needed else "No word is needed by all of them."
    note = (
        f"They are logistic regressions on the words of an input, fitted to the person's own labels and judged on "
        f"{found['dev_items']} dev items. Few items make many models look equal."
    )
    rows = [
        [
            ", ".join(f"{c['cue']} ({c['label']})" for c in own["cues"]) or "none",
            own["dev_cross_entropy"],
            own["dev_accuracy"],
        ]
        for own in filter(None, [*models, found["constant"]])
    ]
    return Section(
        "Alternatives",
        verdict,
        note,
        ("words, and the label that each favours", "dev cross-entropy", "dev accuracy"),
        rows,
    )


def _interval(estimate: float, low: float, high: float) -> str:
    return f"{estimate:+.3f} [{low:+.3f}, {high:+.3f}]" if np.isfinite([estimate, low, high]).all() else ""
