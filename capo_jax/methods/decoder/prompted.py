"""The untrained model, with a preamble for each item."""

import dataclasses
from collections.abc import Callable, Sequence

from capo_jax.data.corpus import Item
from capo_jax.errors import CapoError
from capo_jax.evaluation import baselines
from capo_jax.evaluation.baselines import Histories, History
from capo_jax.methods.decoder.decoding import Decoding
from capo_jax.methods.inputs import Inputs, once_a_cell


def few_shot(history: History, items: Sequence[Item], cell: Inputs) -> list[str]:
    config = cell.config
    return baselines.few_shot(history, items, **config.few_shot, seed=config.seed, cut=cell.language_model.codec.as_cut)


@dataclasses.dataclass(frozen=True)
class Prompted(Decoding):
    function: Callable[[History, Sequence[Item], Inputs], list[str]]
    shows_examples: bool = False

    def check(self, cell: Inputs) -> None:
        codec, positions = cell.language_model.codec, cell.model.source.build().arch.max_positions
        for name, split in ((name, split) for name in cell.annotators for split in cell.config.eval.splits):
            for item, preamble in zip(cell.held_out(split, name), self.preambles(cell, name, split), strict=True):
                if (length := len(codec.prompt(item.inputs, preamble).ids) + codec.max_response_tokens) > positions:
                    raise CapoError(
                        f"{self.name}'s prompt for {name} on {split} item {item.id} takes {length} positions with its "
                        f"response, but the model has {positions}. "
                        f"Lower {'few_shot.examples or ' * self.shows_examples}data.max_prompt_tokens."
                    )

    @once_a_cell
    def preambles(self, cell: Inputs, annotator: str, split: str) -> Sequence[str]:
        items = cell.held_out(split, annotator)
        return self.function(self._histories(cell)[annotator], items, cell) if items else []

    @once_a_cell
    def _histories(self, cell: Inputs) -> Histories:
        return Histories(cell.corpus.task, cell.splits["train"])
