"""The steps that predict, and those that score. Each method and split is scored by itself, so cells share the work."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from capo_jax import storage
from capo_jax.console import log
from capo_jax.data.tasks import Task
from capo_jax.evaluation.evaluator import Evaluator, LabelEvaluator, Scores
from capo_jax.evaluation.metrics.answers import Case, ItemAnswer
from capo_jax.evaluation.metrics.fitted import Fitted
from capo_jax.evaluation.metrics.table import Metric
from capo_jax.evaluation.predictions import Prediction
from capo_jax.methods.backbone import Model
from capo_jax.methods.inputs import Items
from capo_jax.models.embedder import Embedder
from capo_jax.settings.registry import Registered
from capo_jax.steps.step import Step, Value
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record
from capo_jax.training import hosts

PREDICTIONS_FILE, SCORES_FILE = "predictions.jsonl", "scores.json"


class Predict(Step):
    """One method's answers, for its owner's held-out `items`."""

    method: str
    split: str
    items: Items

    @property
    def role(self) -> str:
        return f"{self.method} on {self.split}"

    def save(self, attempt: Attempt, predictions: Iterable[Prediction]) -> None:
        attempt.write_records(PREDICTIONS_FILE, [prediction.to_record() for prediction in predictions])

    def cases(self, context: Context) -> list[Case]:
        records = storage.read_records(context.store[self].path(PREDICTIONS_FILE))
        pairs = zip(self.items, map(Prediction.from_record, records), strict=True)
        return [Case(self.owner, item, prediction) for item, prediction in pairs]


class Fitting(Value):
    """What the evaluators of one split are fitted on. Those of dev are not given the test items."""

    task: Task
    splits: Mapping[str, Items]
    encoder: Model | None


@functools.lru_cache(2)
def _fitted(fitting: Fitting, split: str) -> Fitted:
    return Fitted(fitting.task, fitting.splits, split, Embedder(fitting.encoder.source) if fitting.encoder else None)


class Score(Step):
    """Writes one method's rows of the tables, on one split."""

    method: str
    split: str
    is_on_host = True

    @property
    def role(self) -> str:
        return f"scores of {self.method} on {self.split}"

    def add_to(self, scores: Scores, context: Context) -> None:
        raise NotImplementedError

    def run_alone(self, attempt: Attempt, context: Context) -> Record:
        log.info("Scoring %s", self.role.removeprefix("scores of "))
        with hosts.interruptible():
            self.add_to(scores := Scores(), context)
        attempt.write(SCORES_FILE, json.dumps({"format_version": storage.FORMAT_VERSION, **vars(scores)}).encode())
        return {}


class ScoreAnswers(Score):
    """
    Attributes:
        absent: Annotators whom some method of the cell skips.
        human: By annotator, the items on which their own text is scored, in the place of `predictions`.
        figures: Steps whose records have "figures" of the method's own, for their owners.
        pooled: The pooled model's predictions, against which a personal model's are measured.
    """

    fitting: Fitting
    metrics: tuple[Registered, ...]
    absent: frozenset[str]
    predictions: tuple[Predict, ...] = ()
    human: Mapping[str, Items] | None = None
    figures: tuple[Step, ...] = ()
    pooled: tuple[Predict, ...] = ()

    def add_to(self, scores: Scores, context: Context) -> None:
        cases, evaluator = self.cases(context), self.evaluator()
        figures = {step.owner: context.store[step].record["figures"] for step in self.figures}
        evaluator.score(cases, self.method, self.split, scores, figures)
        with_text = [case for case in cases if case.prediction and case.prediction.greedy]
        scores.generations += self._generations(with_text, evaluator.fitted)

    def cases(self, context: Context) -> list[Case]:
        own = [Case(name, item) for name, items in (self.human or {}).items() for item in items]
        pooled = {(c.annotator, c.item.id): c.prediction for step in self.pooled for c in step.cases(context)}
        cases = (case for step in self.predictions for case in step.cases(context))
        return own + [case._replace(pooled=pooled.get((case.annotator, case.item.id))) for case in cases]

    def evaluator(self) -> Evaluator:
        def entry(own: Registered) -> Metric:
            return Metric(own.name, ItemAnswer, lambda a: [own(text, a.references) for text in a.texts], needs="texts")

        return Evaluator(_fitted(self.fitting, self.split), list(map(entry, self.metrics)), self.absent)

    def _generations(self, cases: Sequence[Case], fitted: Fitted) -> Iterator[Record]:
        """The greedy label and the first sample, beside the human's, for people to read."""
        for answer in (ItemAnswer(case, fitted) for case in cases):
            yield {
                "split": self.split,
                "item": answer.item.id,
                "annotator": answer.annotator,
                "method": self.method,
                "inputs": "\n".join(f"{name}: {text}" for name, text in answer.item.inputs.items()),
                "label": answer.label or "",
                "explanation": answer.texts[0] if answer.texts else "",
                "human_label": ", ".join(answer.gold),
                "human_explanation": " | ".join(answer.references),
            }


class ScorePoint(ScoreAnswers):
    """One point of a method's curve over temperatures."""

    temperature: float = 1.0

    @property
    def role(self) -> str:
        return f"{super().role} at {self.temperature}"

    def add_to(self, scores: Scores, context: Context) -> None:
        self.evaluator().score_point(self.cases(context), self.method, self.split, self.temperature, scores)


class LabelItems(Value):
    """Who is scored on what, by labels alone. With no `targets`, everyone is, whether training saw them or not."""

    task: Task
    items: Items
    targets: tuple[str, ...]

    def evaluator(self, split: str) -> LabelEvaluator:
        return LabelEvaluator(self.task, self.items, self.targets, split)


class ScoreFloors(Score):
    """The best that any labels could score."""

    scored: LabelItems

    @property
    def role(self) -> str:
        return f"scores of the best possible labels on {self.split}"

    def add_to(self, scores: Scores, context: Context) -> None:
        self.scored.evaluator(self.split).score_floors(scores)
