"""Models as the fields of steps: what a step starts from, scores with or decodes, and as whom."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from capo_jax.data.corpus import Item
from capo_jax.data.packing import Ids
from capo_jax.methods.backbone import LanguageModel
from capo_jax.methods.inputs import Items
from capo_jax.models.axes import Tree
from capo_jax.steps.step import Value
from capo_jax.steps.store import Context
from capo_jax.training.inference import Runner


class Voice(NamedTuple):
    """Whom a model answers as, on which items, and what their prompts end with. A shared model has many."""

    annotator: str
    items: Items
    cue: Ids = ()

    def key(self, item: Item) -> str:
        return f"{self.cue[0]}/{item.id}" if self.cue else item.id


class Sampled(Protocol):
    """Responses that a model has written for some voices' items. Their step's code is named only where it is used."""

    def added_to(self, voices: Sequence[Voice], context: Context) -> tuple[Voice, ...]: ...

    def __hash__(self) -> int: ...


class Speaker(Protocol):
    """A model that can answer."""

    @property
    def model(self) -> LanguageModel: ...

    def runner(self, context: Context) -> Runner: ...


class Adapter(Speaker, Protocol):
    """One that has trainable weights, so that training can go on from it."""

    @property
    def embeddings(self) -> int:
        """How many annotators it has one of."""

    def weights(self, context: Context) -> Tree: ...


class Untrained(Value):
    model: LanguageModel

    def runner(self, context: Context) -> Runner:
        return self.model.on(context).runner({})


class Fresh(Untrained):
    """LoRA factors that are drawn from `seed`, or the whole pretrained model."""

    seed: int

    @property
    def embeddings(self) -> int:
        return 0

    def weights(self, context: Context) -> Tree:
        return self.model.on(context).initial_adapter(self.seed)


class Tempered(Value):
    """Another model, with its logits divided by `temperature` wherever they are used."""

    speaker: Speaker
    temperature: float

    @property
    def model(self) -> LanguageModel:
        return self.speaker.model

    def runner(self, context: Context) -> Runner:
        return dataclasses.replace(self.speaker.runner(context), temperature=self.temperature)
