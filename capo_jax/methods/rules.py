"""Methods that predict from the annotator's history, with no model."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from capo_jax.data.corpus import Item
from capo_jax.evaluation.baselines import History
from capo_jax.evaluation.predictions import Prediction
from capo_jax.methods.method import Answering
from capo_jax.methods.setup import Setup
from capo_jax.storage import Record


@dataclasses.dataclass(frozen=True)
class Rule(Answering):
    function: Callable[[History, Item], Prediction]

    def predict(self, setup: Setup, annotators: Sequence[str], split: str) -> Iterator[tuple[list[Prediction], Record]]:
        for history in (setup.histories[annotator] for annotator in annotators):
            yield [self.function(history, item) for item in setup.held_out(split, history.annotator)], {}
