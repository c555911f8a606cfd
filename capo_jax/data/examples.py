"""Turns items into groups: targets alone for SFT, or targets with their contrasts for CAPO."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from capo_jax import seeds
from capo_jax.data.contrasts import SAMPLED, ContrastPolicy
from capo_jax.data.corpus import Item
from capo_jax.data.encoding import Codec, Ids
from capo_jax.data.packing import ResponseGroup


class Example(NamedTuple):
    """A group and its origin. `annotations[i]` is the index in `item` of response i.

    `twin` is the prompt with its terms swapped, where the fairness term applies.
    """

    item: Item
    annotations: tuple[int, ...]
    group: ResponseGroup
    twin: Ids = ()

    def with_reference(self, logprobs: Mapping[str, Sequence[Any]]) -> ResponseGroup:
        """`logprobs` gives, by item id, the reference log-probability of each annotation."""
        reference = tuple(logprobs[self.item.id][index] for index in self.annotations)
        return dataclasses.replace(self.group, reference=reference)


def make_examples(
    items: Sequence[Item], annotator: str | None, codec: Codec, row_length: int, policy: ContrastPolicy | None = None
) -> tuple[list[Example], dict[str, int]]:
    """Examples whose targets are `annotator`'s annotations (or everyone's), and a count of what was cut.

    An item is one example if that fits a row. If not, each target gets its own, with as many of its
    contrasts as fit.
    """
    examples: list[Example] = []
    counts = collections.Counter(dict.fromkeys(["prompts_cut", "responses_cut", "contrasts_dropped"], 0))
    codec.expect(items, None if policy else annotator)
    for item in items:
        people = ((i, a) for i, a in enumerate(item.annotations) if a.annotator != SAMPLED)
        targets = {i: a for i, a in people if annotator in (None, a.annotator)}
        if not targets:
            continue
        contrasts = {i: policy.contrasts(item, target) if policy else [] for i, target in targets.items()}
        prompt = codec.prompt(item.inputs)
        responses = {i: codec.response(item.annotations[i]) for i in set(targets).union(*contrasts.values())}
        ids = {index: response.ids for index, response in responses.items()}
        # Two responses that differ only past the cut have become the same response.
        contrasts = {i: [j for j in others if ids[j] != ids[i]] for i, others in contrasts.items()}
        made = list(_fit(item, prompt.ids, ids, contrasts, row_length))
        examples += made

        pairs = sum(len(others) for example in made for others in example.group.contrasts)
        admitted = sum(len(policy.candidates(item, target)) for target in targets.values()) if policy else 0
        counts.update(
            items=1,
            targets=len(targets),
            pairs=pairs,
            contrasts_dropped=admitted - pairs,
            prompts_cut=int(prompt.cut),
            responses_cut=sum(response.cut for response in responses.values()),
        )
    return examples, dict(counts)


def with_equals(example: Example, policy: ContrastPolicy) -> tuple[tuple[int, ...], ...]:
    """Its contrasts, with a target's own slot for each admitted response that equals it. They stay a fair draw."""
    item, found = example.item, []
    for slot, others in enumerate(example.group.contrasts):
        target = item.annotations[example.annotations[slot]]
        equal, different = policy.equals(item, target), len(policy.candidates(item, target))
        if equal and equal + different > policy.max_contrasts:
            rng = seeds.generator(policy.seed, "equals", item.id, target.annotator)
            equal = int(rng.hypergeometric(equal, different, policy.max_contrasts))
            others = tuple(rng.permutation(others)[: policy.max_contrasts - equal].tolist())
        found.append(others + (slot,) * equal)
    return tuple(found)


def _fit(
    item: Item, prompt: Ids, responses: Mapping[int, Ids], contrasts: Mapping[int, list[int]], row_length: int
) -> Iterator[Example]:
    def example(chosen: Mapping[int, list[int]]) -> Example:
        order = (*chosen, *sorted(set().union(*chosen.values())))
        slots = tuple(tuple(sorted(map(order.index, others))) for others in chosen.values())
        return Example(item, order, ResponseGroup(prompt, tuple(responses[index] for index in order), slots))

    whole = example(contrasts)
    if whole.group.fits(row_length):
        yield whole
        return
    for target, others in contrasts.items():
        shorter = (example({target: others[:count]}) for count in range(len(others), 0, -1))
        yield next((each for each in shorter if each.group.fits(row_length)), example({target: []}))
