"""The table of metrics. Tables and figures show them in this order, and docs/reference/metrics.md defines them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from capo_jax.data.words import words
from capo_jax.evaluation.metrics import labels, soft_labels, style
from capo_jax.evaluation.metrics.answers import Answers, ItemAnswer, Panel
from capo_jax.evaluation.metrics.soft_labels import ItemLabels


@dataclasses.dataclass(frozen=True)
class Metric:
    """
    Attributes:
        of: What `function` takes. Figures of an `ItemAnswer` or `ItemLabels` are kept by item, and get intervals.
        function: Gives a number, or several to be averaged. NaN is no figure.
        better: "higher", "lower", or "zero" if that is the aim.
        needs: The attributes of its argument without which there is no figure.
        shown: Besides results.csv: in the printed "table", among the "differences", in the report's "headline", in the
            tables of "labels", in the printed "label_table", in the "receipt", and there for the "baselines" too.
        heading: Of its column in a printed table.
        weight: The count by which a rate is averaged over items, so that it is a total over a total.
    """

    name: str
    of: type
    function: Callable[[Any], Any]
    better: str = "higher"
    needs: str = ""
    shown: str = ""
    heading: str = ""
    weight: str = ""


def _likelihood(name: str, weight: str = "", shown: str = "", heading: str = "") -> Metric:
    return Metric(name, ItemAnswer, lambda a: a.likelihood[name], "lower", "likelihood", shown, heading, weight)


def _style(feature: str) -> Metric:
    return Metric(
        f"style_kl_{feature}", Answers, lambda a: a.style_divergences.get(feature, math.nan), "lower", _STYLED
    )


def _distance(name: str, heading: str) -> Metric:
    function = functools.partial(ItemLabels.distance, name=name)
    return Metric(name, ItemLabels, function, "lower", shown="labels label_table receipt baselines", heading=heading)


def _side(side: str, figure: str, shown: str, heading: str = "") -> Metric:
    return Metric(f"{side}_{figure}", ItemLabels, lambda i: i.by_side(side, figure), shown=shown, heading=heading)


_COMPARED = "differences headline"
_MAIN = f"table {_COMPARED}"
_NAMED, _SAMPLED, _STYLED = "texts judge", "texts prediction", "has_style prediction"
_LABELLED = "prediction is_labelled"

# fmt: off
METRICS = {metric.name: metric for metric in [
    Metric("attribution", ItemAnswer, ItemAnswer.attribution, needs=_NAMED, shown=_MAIN),
    _likelihood("nll", "tokens", _MAIN, "NLL"),
    Metric("energy_score", ItemAnswer, ItemAnswer.energy_score, "lower", shown=_MAIN, heading="energy"),
    Metric("identification", ItemAnswer, ItemAnswer.identified, needs="likelihood others", shown=_COMPARED,
           heading="identified", weight="responses"),
    Metric("author_log_loss", ItemAnswer, ItemAnswer.author_log_loss, "lower", "likelihood others", _MAIN,
           "author loss", "responses"),
    Metric("personal_bits", ItemAnswer, ItemAnswer.personal_bits, needs="likelihood", shown="table headline",
           heading="bits", weight="responses"),
    Metric("swap_gap", ItemAnswer, ItemAnswer.swap_gap, "lower", shown=_MAIN, heading="swap gap"),
    _likelihood("nll_label", "label_tokens"),
    _likelihood("nll_explanation", "explanation_tokens"),
    Metric("preference_margin", ItemAnswer, lambda a: [x.logprob - y.logprob for x, y in a.pairs],
           needs="pairs", shown=_COMPARED, heading="margin"),
    Metric("preference_accuracy", ItemAnswer,
           lambda a: [x.logprob / x.tokens > y.logprob / y.tokens for x, y in a.pairs],
           needs="pairs"),
    Metric("label_accuracy", ItemAnswer, lambda a: a.label in a.gold, needs=_LABELLED, shown=_MAIN, heading="accuracy"),
    _likelihood("bits_per_byte", "bytes", "headline"),
    *map(_likelihood, ("tokens", "label_tokens", "explanation_tokens", "bytes", "responses")),
    Metric("rouge_l", ItemAnswer, lambda a: a.rouge["rougeL"], needs=_SAMPLED, shown="headline", heading="ROUGE-L"),
    Metric("rouge_1", ItemAnswer, lambda a: a.rouge["rouge1"], needs=_SAMPLED),
    Metric("rouge_2", ItemAnswer, lambda a: a.rouge["rouge2"], needs=_SAMPLED),
    Metric("parse_rate", ItemAnswer, lambda a: [output.label is not None for output in a.outputs],
           needs="outputs", shown="table headline", heading="parsed"),
    Metric("stop_rate", ItemAnswer, lambda a: [output.stopped for output in a.outputs],
           needs="outputs"),
    Metric("attribution_excess", ItemAnswer, lambda a: a.attribution() - a.attribution(human=True),
           "zero", f"{_NAMED} prediction"),
    Metric("attribution_plain", ItemAnswer, lambda a: a.attribution("plain"), needs=_NAMED),
    Metric("attribution_embedding", ItemAnswer, lambda a: a.attribution("embedding"), needs=f"{_NAMED} embed"),
    Metric("attribution_accuracy", ItemAnswer, lambda a: a.taken_for[a.annotator], needs=_NAMED),
    Metric("copy_rate", ItemAnswer, lambda a: [text in a.fitted.seen for text in a.texts], "lower", "texts"),
    Metric("words", ItemAnswer, lambda a: [len(words(text)) for text in a.parsed], needs="parsed"),
    Metric("embedding_similarity", ItemAnswer, ItemAnswer.similarity, needs=f"{_SAMPLED} embed"),

    Metric("micro_f1", ItemLabels, lambda i: i.gold[i.shares.argmax()] == i.gold.max(),
           shown="labels label_table receipt baselines", heading="F1"),
    _distance("cross_entropy", "cross-entropy"),
    _distance("manhattan", "Manhattan"),
    _distance("brier", "Brier"),
    Metric("lewidi_error", ItemLabels, ItemLabels.errors, "lower", shown="labels label_table", heading="LeWiDi error"),
    Metric("lewidi_soft", ItemLabels, lambda i: labels.soft_distance(i.task, i.shares, i.gold),
           "lower", shown="labels", heading="LeWiDi soft"),
    Metric("soft_bce", ItemLabels, lambda i: soft_labels.soft_bce(i.shares, i.gold), "lower"),
    *(_side(side, "accuracy", "labels receipt", f"{side} right") for side in ("majority", "minority")),
    *(_side(side, "probability", "receipt") for side in ("majority", "minority")),

    Metric("top_label_share", Answers, Answers.top_label_share, "lower", "is_labelled"),
    Metric("macro_f1", Answers, lambda a: labels.macro_f1(a.labels, [x.gold for x in a.answers]), needs=_LABELLED),
    Metric("attribution_group_5", Answers, lambda a: a.group_accuracy(5), needs="lineup"),
    Metric("attribution_group_20", Answers, lambda a: a.group_accuracy(20), needs="lineup"),
    Metric("bleu", Answers, Answers.bleu, needs="explained prediction"),
    Metric("style_kl", Answers, lambda a: list(a.style_divergences.values()), "lower", _STYLED),
    *map(_style, style.FEATURES),

    Metric("dic", Panel, lambda p: labels.relative_gap(p.kappas(true=True), p.kappas(true=False)), "lower",
           "several is_labelled"),
    Metric("bae", Panel, lambda p: 1 - labels.relative_gap(p.kappas(true=True), p.cosines()),
           needs="several embed parsed"),
]}
# fmt: on
WEIGHTS = {metric.name: metric.weight for metric in METRICS.values() if metric.weight}


def shown_in(place: str) -> list[str]:
    return [metric.name for metric in METRICS.values() if place in metric.shown.split()]


def heading(name: str) -> str:
    return (name in METRICS and METRICS[name].heading) or name


def measure(subject: object, extra: Iterable[Metric] = (), only: Iterable[str] = METRICS) -> dict[str, float]:
    """Every figure that `subject` has."""
    figures = {
        metric.name: float(np.mean(metric.function(subject)))
        for metric in (*map(METRICS.__getitem__, only), *extra)
        if isinstance(subject, metric.of) and all(getattr(subject, need) for need in metric.needs.split())
    }
    return {name: figure for name, figure in figures.items() if not math.isnan(figure)}
