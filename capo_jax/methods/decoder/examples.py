"""What a trained model sees: its examples, packed into rows."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from capo_jax import storage
from capo_jax.data import packing
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Item
from capo_jax.data.examples import Example, make_examples, with_equals
from capo_jax.data.packing import Ids, ResponseGroup, Rows
from capo_jax.data.swaps import Swaps
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.backbone import LanguageModel
from capo_jax.methods.decoder.speakers import Sampled, Voice
from capo_jax.methods.inputs import Items
from capo_jax.models.transformer import check_bounds
from capo_jax.steps.step import Value
from capo_jax.steps.store import Context

CUTS = {
    "prompts_cut": "prompts were cut to data.max_prompt_tokens",
    "responses_cut": "responses were cut to data.max_response_tokens",
    "contrasts_dropped": "contrasts were dropped to fit capo.max_contrasts or batch.row_length",
    "samples_dropped": "sampled contrasts were dropped, since they did not parse",
    "twins_dropped": "items got no fairness term, since their twins did not fit batch.row_length",
}


class Examples(Value):
    """Targets, with their contrasts if there is a policy, and with their twins if there are terms to swap."""

    model: LanguageModel
    voices: tuple[Voice, ...]
    row_length: int
    contrasts: ContrastPolicy | None = None
    swaps: Swaps | None = None
    samples: Sampled | None = None

    @functools.cached_property
    def text_digest(self) -> str:
        """The same for all models that have one tokenizer."""
        return storage.digest(self.description[0] | {"model": self.model.codec_digest})

    def make(self) -> tuple[list[Example], dict[str, int]]:
        """With counts of the targets and pairs, and of what was cut to fit."""
        examples, counts, length = [], collections.Counter[str](), self.row_length
        for voice in self.voices:
            target = None if voice.annotator == EVERYONE else voice.annotator
            plain, own = make_examples(voice.items, target, self.model.codec, length - len(voice.cue), self.contrasts)
            counts.update(own)
            for item, annotations, group, _ in plain:
                group = dataclasses.replace(group, prompt=group.prompt + voice.cue) if voice.cue else group
                twin = self._twin_prompt(item, voice.cue)
                if twin and not self._with_twin(group, twin).fits(length):
                    counts["twins_dropped"], twin = counts["twins_dropped"] + 1, ()
                examples.append(Example(item._replace(id=voice.key(item)), annotations, group, twin))
        return examples, dict(counts)

    def checked(self, context: Context) -> tuple[list[Example], dict[str, int]]:
        """`make`, once for a group, and with no id or position beyond the model's tables."""

        def check() -> tuple[list[Example], dict[str, int]]:
            voices = self.samples.added_to(self.voices, context) if self.samples else self.voices
            examples, counts = dataclasses.replace(self, voices=voices).make()
            if sequences := [e.group.prompt + response for e in examples for response in e.group.responses]:
                arch = self.model.on(context).policy.model.arch
                check_bounds(arch, np.array(list(map(max, sequences))), max(map(len, sequences)))
            return examples, counts

        return context.once(self, check)

    def groups(self, context: Context) -> list[ResponseGroup]:
        return [example.group for example in self.checked(context)[0]]

    def has_pair(self) -> bool:
        singles = (voice._replace(items=Items([item])) for voice in self.voices for item in voice.items)
        return any(dataclasses.replace(self, voices=(voice,)).make()[1].get("pairs") for voice in singles)

    def rows(
        self, context: Context, prefers: bool, reference: Mapping[str, Sequence[Any]] | None, keeps_equal: bool = False
    ) -> list[Rows]:
        """Unless it `prefers`, contrasts are packed and then left out, so a control's steps have CAPO's very targets.

        `reference` has, by `Voice.key`, the log-probability of each annotation.
        """
        length, width, groups, kept = self.row_length, context.execution.contrast_slots, [], []
        for example in self.checked(context)[0]:
            group = example.with_reference(reference) if reference else example.group
            if keeps_equal and self.contrasts:
                group = dataclasses.replace(group, contrasts=with_equals(example, self.contrasts))
            groups.append(self._with_twin(group, example.twin))
            kept.append(groups[-1] if prefers else self._with_twin(group.targets_only(), example.twin))
        return [packing.lay_out([kept[i] for i in row], length, width) for row in packing.assign(groups, length)]

    def _twin_prompt(self, item: Item, cue: Ids) -> Ids:
        """The prompt with its terms swapped. Empty if that changes nothing, as when the terms are cut off."""
        if not (self.swaps and (inputs := self.swaps.twin(item.inputs))):
            return ()
        twin = self.model.codec.prompt(inputs).ids
        return () if twin == self.model.codec.prompt(item.inputs).ids else twin + cue

    def _with_twin(self, group: ResponseGroup, twin: Ids) -> ResponseGroup:
        codec = self.model.codec
        return group.with_twin(twin, list(map(codec.label, codec.task.labels))) if twin else group
