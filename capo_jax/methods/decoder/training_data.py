"""What a trained method sees: its examples, packed into rows, in a seeded order."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from capo_jax.data import packing
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Item
from capo_jax.data.examples import Example, make_examples
from capo_jax.data.packing import Ids, ResponseGroup, Rows
from capo_jax.data.pipeline import RowStream
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.setup import Setup
from capo_jax.models.transformer import check_bounds

Reference = Mapping[str, Sequence[float]]  # By `Voice.key`, the log-probability of each annotation.
References = Mapping[str, Reference]  # By owner.

CUTS = {
    "prompts_cut": "prompts were cut to data.max_prompt_tokens",
    "responses_cut": "responses were cut to data.max_response_tokens",
    "contrasts_dropped": "contrasts were dropped to fit capo.max_contrasts or batch.row_length",
    "twins_dropped": "items got no fairness term, since their twins did not fit batch.row_length",
}
_WORTH_TRIMMING = 2e11  # Token slots x parameters.


class Voice(NamedTuple):
    """Whom a model answers as, on which items, and what their prompts end with. A shared model has many."""

    annotator: str
    items: Sequence[Item]
    cue: Ids = ()

    def key(self, item: Item) -> str:
        return f"{self.cue[0]}/{item.id}" if self.cue else item.id


class TrainingData(NamedTuple):
    """`counts` says how many targets and pairs there are, and what was cut to fit."""

    stream: RowStream
    counts: dict[str, int]


def examples_of(
    setup: Setup, voices: Iterable[Voice], policy: ContrastPolicy | None = None
) -> tuple[list[Example], dict[str, int]]:
    examples, counts, length = [], collections.Counter[str](), setup.config.batch.row_length
    for voice in voices:
        target = None if voice.annotator == EVERYONE else voice.annotator
        plain, own = make_examples(voice.items, target, setup.codec, length - len(voice.cue), policy)
        counts.update(own)
        for item, annotations, group, _ in plain:
            group = dataclasses.replace(group, prompt=group.prompt + voice.cue) if voice.cue else group
            twin = twin_prompt(setup, item, voice.cue) if setup.config.fairness.weight else ()
            if twin and not _with_twin(setup, group, twin).fits(length):
                counts["twins_dropped"], twin = counts["twins_dropped"] + 1, ()
            examples.append(Example(item._replace(id=voice.key(item)), annotations, group, twin))
    if sequences := [e.group.prompt + response for e in examples for response in e.group.responses]:
        check_bounds(setup.backbone.policy.model.arch, np.array(list(map(max, sequences))), max(map(len, sequences)))
    return examples, dict(counts)


def twin_prompt(setup: Setup, item: Item, cue: Ids) -> Ids:
    """The prompt with `fairness.swaps` swapped. Empty if that changes nothing, as when the terms are cut off."""
    if not (setup.swaps and (inputs := setup.swaps.twin(item.inputs))):
        return ()
    twin = setup.codec.prompt(inputs).ids
    return () if twin == setup.codec.prompt(item.inputs).ids else twin + cue


def pack(setup: Setup, examples: Sequence[Example], prefers: bool, reference: Reference | None) -> list[Rows]:
    """Unless it `prefers`, contrasts are packed and then left out, so a control's steps have CAPO's very targets.

    Rows have one shape either way, so SFT and CAPO share a compiled step.
    """
    length, width = setup.config.batch.row_length, setup.config.capo.max_contrasts
    groups, kept = [], []
    for example in examples:
        group = example.with_reference(reference) if reference else example.group
        groups.append(_with_twin(setup, group, example.twin))
        kept.append(groups[-1] if prefers else _with_twin(setup, group.targets_only(), example.twin))
    return [packing.lay_out([kept[i] for i in row], length, width) for row in packing.assign(groups, length)]


def trimmed(setup: Setup, rows: list[list[Rows]]) -> list[list[Rows]]:
    """The rows of adapters that train together, without the padding that all have, if that is worth a compile."""
    length = -(-max(int(packing.used_slots(row)) for own in rows for row in own) // 64) * 64
    spared = (setup.config.batch.row_length - length) * sum(map(len, rows)) * setup.config.capo.epochs
    if spared * setup.backbone.parameters["non_embedding"] < _WORTH_TRIMMING:
        return rows
    return [[packing.shorten(row, length) for row in own] for own in rows]


def _with_twin(setup: Setup, group: ResponseGroup, twin: Ids) -> ResponseGroup:
    return group.with_twin(twin, list(map(setup.codec.label, setup.codec.task.labels))) if twin else group
