"""Methods that predict from the annotator's history, with no model."""

import dataclasses
from collections.abc import Callable

from capo_jax.data.corpus import Item
from capo_jax.data.tasks import Task
from capo_jax.evaluation.baselines import Histories, History
from capo_jax.evaluation.predictions import Prediction
from capo_jax.methods.inputs import Inputs, Items
from capo_jax.methods.method import Answering
from capo_jax.methods.scoring import Predict
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record


class ApplyRule(Predict):
    rule: Callable[[History, Item], Prediction]
    task: Task
    train: Items

    def group_size(self, context: Context) -> int:
        return 256

    def run_alone(self, attempt: Attempt, context: Context) -> Record:
        history = context.once((self.task, self.train.digest), lambda: Histories(self.task, self.train))[self.owner]
        self.save(attempt, (self.rule(history, item) for item in self.items))
        return {}


@dataclasses.dataclass(frozen=True)
class Rule(Answering):
    function: Callable[[History, Item], Prediction]

    def prediction(self, cell: Inputs, annotator: str, split: str) -> Predict:
        return ApplyRule(*self.place(cell, annotator, split), self.function, cell.corpus.task, cell.splits["train"])
