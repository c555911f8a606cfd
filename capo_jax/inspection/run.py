"""`capo inspect`: hands a finished cell's models and data to the three ways of looking."""

import functools
from collections.abc import Sequence

import numpy as np

from capo_jax.console import log
from capo_jax.data import crowds
from capo_jax.data.corpus import Annotation, Item
from capo_jax.errors import CapoError, unknown
from capo_jax.inspection import alternatives, biases, influence
from capo_jax.inspection.cues import Inputs
from capo_jax.storage import Record
from capo_jax.use.trained import TrainedCell

_MOST_ITEMS = 2000  # Of a split, for `biases`.
_MOST_POOLED = 8
_MOST_RANKED = 5000  # Their gradients take 2.5 GiB.


class Inspection:
    def __init__(self, trained: TrainedCell, annotator: str, method: str) -> None:
        self._trained, self._annotator, self._method = trained, annotator, trained.named(method)
        self._corpus = trained.inputs.corpus
        if annotator not in self._corpus.annotators:
            raise unknown("annotator of this run", annotator, self._corpus.annotators)

    @property
    def about(self) -> Record:
        config = self._trained.config
        return {
            "annotator": self._annotator,
            "method": self._method,
            "model": config.model.name,
            "dataset": config.data.source,
        }

    def biases(self) -> Record:
        trained, splits = self._trained, self._corpus.splits
        model = functools.partial(trained.label_probabilities, runner=trained.runner(self._annotator, self._method))
        names = trained.annotators(self._method)
        if self._method == "sft_pooled":
            raise CapoError("biases compares an annotator's model with sft_pooled. Choose another --method.")
        if "sft_pooled" in trained.record["models"]:
            members, title = [("", "sft_pooled")], "sft_pooled"
        elif len(names) > 1:
            labelled = self._corpus.items_labelled
            chosen = sorted(names, key=lambda name: -labelled.get(name, 0))[:_MOST_POOLED]
            members, title = [(name, self._method) for name in chosen], f"the mean of {len(chosen)} annotators' models"
        else:
            raise CapoError("biases needs a pooled model to compare with. Add sft_pooled to the run's methods.")

        def pooled(items: Sequence[Inputs]) -> np.ndarray:
            return np.mean([trained.label_probabilities(items, trained.runner(*each)) for each in members], axis=0)

        train, held_out = splits["train"][:_MOST_ITEMS], splits["dev"][:_MOST_ITEMS] + splits["test"][:_MOST_ITEMS]
        if not held_out:
            raise CapoError(f"biases confirms its cues on held-out items, and {self._corpus.name} has none.")
        log.info("Looking for biases against %s", title)
        return biases.find(trained.task, train, held_out, self._annotator, model, pooled) | {"pooled": title}

    def influence(self, behaviour: str, counterfactual: str, items: Sequence[str] = ()) -> Record:
        """On the annotator's responses to the held-out `items`, or to all dev items."""
        runner, codec = self._trained.runner(self._annotator, self._method), self._trained.codec
        asked, train = self._cases(self._asked(items)), self._cases(self._own("train"))
        if len(train) > _MOST_RANKED:
            raise CapoError(
                f"influence ranks up to {_MOST_RANKED} annotations, and {self._annotator} has {len(train)}."
            )
        found = influence.gradients(runner, codec, influence.BEHAVIOURS[behaviour], asked, "the behaviour's gradient")
        values, total_P = list[float](), np.zeros(1, np.float32)
        for value, gradient_P in found:
            values, total_P = [*values, value], total_P + gradient_P
        if not values:
            raise CapoError(f"These items have no response of {self._annotator}'s with a {behaviour} to explain.")
        of_train = influence.gradients(runner, codec, influence.likelihood, train, "the annotations' gradients")
        changes_N = influence.changes(
            np.fromiter((each for _, each in of_train), (np.float32, len(total_P)), len(train)),
            total_P / len(values),
            counterfactual,
        )
        ranked = [
            {
                "item": item.id,
                "change": change,
                "inputs": dict(item.inputs),
                "label": own.label,
                "explanation": own.explanation,
            }
            for (item, own), change in zip(train, changes_N.tolist(), strict=True)
        ]
        question = {"behaviour": behaviour, "counterfactual": counterfactual, "responses": len(values)}
        return question | {
            "value": float(np.mean(values)),
            "annotations": sorted(ranked, key=lambda r: -abs(r["change"])),
        }

    def alternatives(self) -> Record:
        if not (dev := self._own("dev")):
            raise CapoError(f"alternatives are judged on dev, where {self._annotator} has no item.")
        return alternatives.find(self._own("train"), dev, self._annotator)

    def _own(self, split: str) -> list[Item]:
        return crowds.by_annotator(self._corpus.splits[split]).get(self._annotator, [])

    def _asked(self, ids: Sequence[str]) -> list[Item]:
        """An id that both splits have is dev's, unless it is written test/ID."""
        test, dev = self._own("test"), self._own("dev")
        known = {f"test/{item.id}": item for item in test} | {item.id: item for item in (*test, *dev)}
        if missing := [item_id for item_id in ids if item_id not in known]:
            raise unknown(f"held-out item of {self._annotator}", missing[0], known)
        return [known[item_id] for item_id in ids] or dev

    def _cases(self, items: Sequence[Item]) -> list[tuple[Item, Annotation]]:
        return [(item, own) for item in items for own in item.by(self._annotator)]
