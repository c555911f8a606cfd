"""Scores every method's predictions alike, and the human text beside them."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from capo_jax.data import crowds
from capo_jax.data.corpus import Item, annotators_of
from capo_jax.data.tasks import Task
from capo_jax.evaluation import item_scores
from capo_jax.evaluation.item_scores import EVERYONE, HUMAN
from capo_jax.evaluation.metrics import labels, soft_labels
from capo_jax.evaluation.metrics import table as metrics
from capo_jax.evaluation.metrics.answers import Answers, Case, ItemAnswer, Panel
from capo_jax.evaluation.metrics.fitted import Fitted, Judge
from capo_jax.evaluation.metrics.soft_labels import ItemLabels, LabelPrediction
from capo_jax.progress import progress_bar
from capo_jax.storage import Record

LabelPredictions = dict[str, dict[str, LabelPrediction]]  # By item, then annotator. EVERYONE stands for each of them.


def shared_labels(task: Task, items: Sequence[Item], shares_NC: np.ndarray) -> LabelPredictions:
    """The same for each annotator. `shares_NC` may be one row for all items."""
    rows = np.broadcast_to(shares_NC, (len(items), len(task.labels)))
    given = (LabelPrediction(soft_labels.chosen_labels(task, own_C, 0.5), own_C.tolist()) for own_C in rows)
    return {item.id: {EVERYONE: own} for item, own in zip(items, given, strict=True)}


@dataclasses.dataclass
class Scores:
    """Rows of tables: for each item, each annotator and all, each pair of annotators, and each temperature."""

    items: list[Record] = dataclasses.field(default_factory=list)
    totals: list[Record] = dataclasses.field(default_factory=list)
    matrices: list[Record] = dataclasses.field(default_factory=list)
    curves: list[Record] = dataclasses.field(default_factory=list)
    generations: list[Record] = dataclasses.field(default_factory=list)  # For people to read.

    def add(self, place: Record, rows: list[Record], of_sets: Mapping[str, Record] | None = None) -> None:
        """`rows` are of items, and their means become totals. `of_sets` has more totals, by annotator."""
        frame, of_sets = pd.DataFrame(rows), of_sets or {}
        by_annotator = item_scores.means_by_annotator(frame)
        for annotator in dict.fromkeys([*of_sets, *by_annotator]):
            means = by_annotator[annotator]
            self.totals += [
                {**place, "annotator": annotator, "metric": metric, "value": value}
                for metric, value in (means | of_sets.get(annotator, {})).items()
                if not np.isnan(value)
            ]
        self.items += [place | row for row in rows]

    def label_rows(self, place: Record, predicted: Sequence[ItemLabels]) -> list[Record]:
        """Adds each label's recall, and returns the items' rows."""
        recall = place | {"matrix": "recall", "row": EVERYONE}
        self.matrices += [recall | {"column": label, "value": x} for label, x in soft_labels.recalls(predicted).items()]
        return [{"annotator": EVERYONE, "item": own.item.id, **metrics.measure(own)} for own in predicted]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """For the methods that answer for one annotator at a time, on the split that `fitted` is for.

    Attributes:
        extra: Metrics from outside the table.
        absent: Annotators whom some method skips. So that all methods meet the same, they rival nobody's model.
    """

    fitted: Fitted
    extra: Sequence[metrics.Metric] = ()
    absent: Collection[str] = ()

    def score(
        self, cases: Sequence[Case], method: str, split: str, into: Scores, figures: Mapping[str, Record] | None = None
    ) -> None:
        """Adds one method's rows, for all its annotators on one split. `figures` are the method's own, by annotator."""
        place, by_annotator = {"method": method, "split": split}, self._answers(cases, f"scoring {method} on {split}")
        answers = [answer for own in by_annotator.values() for answer in own.answers]
        rows = [{"annotator": a.annotator, "item": a.item.id, **metrics.measure(a, self.extra)} for a in answers]
        for name, own in by_annotator.items() if len(by_annotator) <= crowds.LINEUP else ():
            into.matrices += [place | {"row": name} | cell for cell in _matrices(own)]

        predicted: LabelPredictions = collections.defaultdict(dict)
        for a in answers:
            if a.prediction and a.prediction.label_probabilities:
                given = LabelPrediction([a.label] if a.label else [], a.prediction.label_probabilities)
                predicted[a.item.id][a.annotator] = given
        items = crowds.rejoined(case.item for case in cases)
        rows += into.label_rows(place, [ItemLabels(self.fitted.task, items[id], own) for id, own in predicted.items()])

        # Figures of a whole set are averaged over annotators, and those of items are pooled.
        totals = {name: metrics.measure(own) | (figures or {}).get(name, {}) for name, own in by_annotator.items()}
        means = pd.DataFrame(list(totals.values())).mean().to_dict()
        into.add(place, rows, totals | {EVERYONE: means | metrics.measure(Panel(by_annotator, self.fitted))})

    def score_point(self, cases: Sequence[Case], method: str, split: str, temperature: float, into: Scores) -> None:
        """Adds one point of a method's curve."""
        for answer in (answer for own in self._answers(cases).values() for answer in own.answers):
            place = {"method": method, "annotator": answer.annotator, "split": split, "item": answer.item.id}
            figures = metrics.measure(answer, only=("attribution", "nll", "tokens"))
            into.curves.append(place | {"temperature": temperature} | figures)

    def _answers(self, cases: Sequence[Case], title: str | None = None) -> dict[str, Answers]:
        grouped, by_item = collections.defaultdict(list), collections.defaultdict(list)
        for case in cases:
            grouped[case.annotator].append(case)
        by_annotator = {name: Answers(own, self.fitted) for name, own in grouped.items()}
        judged = [answer for own in by_annotator.values() for answer in own.judged]
        self._attribute(judged, title if len(grouped) > crowds.CROWD else None)
        for answer in (answer for own in by_annotator.values() for answer in own.answers):
            by_item[answer.item.id, answer.item.annotations[0].annotator].append(answer)
        for answers in by_item.values():
            for answer in answers:
                answer.others = [
                    other for other in answers if other is not answer and other.annotator not in self.absent
                ]
        return by_annotator

    def _attribute(self, answers: Sequence[ItemAnswer], title: str | None) -> None:
        """In large batches. The embedder and the classifiers remember each text, for the metrics to ask one by one."""
        by_judge: dict[Judge, list[str]] = collections.defaultdict(list)
        for answer in answers:
            by_judge[answer.judge] += answer.parsed + answer.references
        if self.fitted.embed and answers:
            self.fitted.embed([text for texts in by_judge.values() for text in texts])
        with progress_bar(title, len(by_judge)) as advance:
            for judge, texts in by_judge.items():
                for attributor in judge.attributors.values():
                    attributor.probabilities(texts)
                advance()


def _matrices(own: Answers) -> Iterator[Record]:
    """The NLL that one annotator's model gives to each annotator's responses, and whom its texts are taken for."""
    for other in annotators_of(answer.item for answer in own.answers if answer.likelihoods):
        rows = pd.DataFrame([found for answer in own.answers if (found := answer.likelihood_of(other))])
        yield {"matrix": "cross_nll", "column": other, "value": item_scores.mean(rows, "nll")}
    for author in own.lineup.authors if own.judged else ():
        share = float(np.mean([answer.taken_for[author] for answer in own.judged]))
        yield {"matrix": "confusion", "column": author, "value": share}


class LabelEvaluator:
    """For the methods that give labels and no text. With no `targets` it scores everyone, seen in training or not."""

    def __init__(self, task: Task, items: Sequence[Item], targets: Collection[str], split: str) -> None:
        self.task, self.split = task, split
        wanted = set(targets)
        scored = ((item, [name for name in annotators_of([item]) if not wanted or name in wanted]) for item in items)
        self.scored = [(item, names) for item, names in scored if names]

    def score(self, predictions: LabelPredictions, method: str, into: Scores) -> None:
        place, rows, predicted = {"method": method, "split": self.split}, [], []
        for item, names in self.scored:
            given = predictions[item.id]
            predicted.append(ItemLabels(self.task, item, {name: given.get(name) or given[EVERYONE] for name in names}))
            for name in (name for name in names if name in given):
                is_right = given[name].labels[0] in labels.labels_by(item, name)
                rows.append({"annotator": name, "item": item.id, "label_accuracy": float(is_right)})
        into.add(place, into.label_rows(place, predicted) + rows)

    def score_floors(self, into: Scores) -> None:
        floors = ((item, soft_labels.floors(self.task, item, names)) for item, names in self.scored)
        rows = [{"annotator": EVERYONE, "item": item.id, **own} for item, own in floors]
        into.add({"method": HUMAN, "split": self.split}, rows)
