"""The untrained model, with a preamble for each item."""

import dataclasses
from collections.abc import Callable, Sequence

from capo_jax.data.corpus import Item
from capo_jax.data.words import are_plain
from capo_jax.errors import CapoError
from capo_jax.evaluation import baselines
from capo_jax.evaluation.baselines import History
from capo_jax.methods.decoder.prediction import Decoding
from capo_jax.methods.setup import Setup
from capo_jax.storage import Record


def few_shot(history: History, items: Sequence[Item], setup: Setup) -> list[str]:
    return baselines.few_shot(history, items, **setup.config.few_shot, seed=setup.config.seed, cut=setup.codec.as_cut)


@dataclasses.dataclass(frozen=True)
class Prompted(Decoding):
    function: Callable[[History, Sequence[Item], Setup], list[str]]
    counts_words: bool = False
    shows_examples: bool = False

    def check(self, setup: Setup) -> None:
        codec, positions = setup.codec, setup.backbone.policy.model.arch.max_positions
        for name, split in ((name, split) for name in setup.annotators for split in setup.config.eval.splits):
            items = setup.held_out(split, name)
            for item, preamble in zip(items, self.preambles(setup, name, items) if items else (), strict=True):
                if (length := len(codec.prompt(item.inputs, preamble).ids) + codec.max_response_tokens) > positions:
                    raise CapoError(
                        f"{self.name}'s prompt for {name} on {split} item {item.id} takes {length} positions with its "
                        f"response, but the model has {positions}. "
                        f"Lower {'few_shot.examples or ' * self.shows_examples}data.max_prompt_tokens."
                    )

    def model_inputs(self, setup: Setup, annotator: str) -> Record:
        inputs = {"model": setup.model_identity, "ends": "with the explanation's line", **self.reads(setup.config)}
        texts = (a.explanation for item in setup.corpus.splits["train"] for a in item.annotations)
        # Format version 1 split plain words as they are split now, and others wrongly. It cut no example.
        if self.counts_words and not setup.remembered("plain words", lambda: are_plain(texts)):
            inputs["words"] = "of any script"
        if self.shows_examples and setup.remembered(("cut", annotator), lambda: _has_cut_example(setup, annotator)):
            inputs["examples"] = "cut to the limits"
        return inputs

    def preambles(self, setup: Setup, annotator: str, items: Sequence[Item]) -> list[str]:
        return self.function(setup.histories[annotator], items, setup)


def _has_cut_example(setup: Setup, annotator: str) -> bool:
    history, codec = setup.histories[annotator], setup.codec
    return any(codec.prompt(item.inputs).cut or codec.response(history.first(item)).cut for item in history.items)
