"""Items and their labels as arrays, cut into blocks. A block is to a classifier what a packed row is to a decoder.

Shapes: N items, S slots (an item's annotators), C labels, F features, R rows, T tokens, M traits.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from capo_jax import seeds
from capo_jax.data.corpus import Item, annotators_of
from capo_jax.data.tasks import Task
from capo_jax.models import embedder

UNSEEN = -1


class Block(NamedTuple):
    """NumPy or JAX arrays, under any leading axes. An item's annotators take its slots in the order of their names."""

    inputs: Any  # [N, F] features, or [N, T] tokens for an encoder that is fine-tuned, or those `packed`.
    lengths: Any  # [N] Tokens. Zero with features.
    is_target: Any  # [N] False in padding.
    shares: Any  # [N, C] The soft label.
    annotators: Any  # [N, S] Indices into the panel, or UNSEEN.
    traits: Any  # [N, S, M]
    given: Any  # [N, S, C] Each annotator's labels. All False in an empty slot.

    def blank(self) -> "Block":
        return Block._make(map(np.zeros_like, self))

    def take(self, indices: Any) -> "Block":
        return Block._make(array[indices] for array in self)

    def cut(self, size: int) -> list["Block"]:
        """Blocks of `size` items. The last is padded."""
        count = len(self.inputs)
        padded = Block._make(np.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)) for x in self)
        return [padded.take(slice(start, start + size)) for start in range(0, count, size)]

    def anonymous(self) -> "Block":
        """With one slot left, for a model that reads none."""
        return self._replace(annotators=self.annotators[:, :1], traits=self.traits[:, :1, :1], given=self.given[:, :1])


def packed(blocks: Sequence[Block]) -> list[Block]:
    """With inputs [2, R, T]: the tokens, in as few rows as the fullest block needs, and each one's item, or N."""
    count, length = blocks[0].inputs.shape
    texts = [{n: block.inputs[n, : block.lengths[n]].tolist() for n in range(count)} for block in blocks]
    rows = [embedder.pack(own, length) for own in texts]
    inputs_B2RT = np.zeros((len(blocks), 2, max(map(len, rows)), length), np.int32)
    inputs_B2RT[:, 1] = count
    for inputs_2RT, own in zip(inputs_B2RT, rows, strict=True):
        for index, row in enumerate(own):
            pairs = [(token, item) for item, ids in row.items() for token in ids]
            inputs_2RT[:, index, : len(pairs)] = np.transpose(pairs)
    return [block._replace(inputs=inputs_2RT) for block, inputs_2RT in zip(blocks, inputs_B2RT, strict=True)]


@dataclasses.dataclass(frozen=True)
class Panel:
    """The annotators of the training items, and what is known of anyone."""

    names: tuple[str, ...]
    known: Mapping[str, Mapping[str, str]]

    @functools.cached_property
    def indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @functools.cached_property
    def traits(self) -> dict[str, np.ndarray]:
        """By annotator: 1, then each numeric trait standardised, and each other one-hot. What is unknown is 0."""
        people = sorted({*self.names, *self.known})
        columns = [np.ones(len(people))]
        for trait in sorted({trait for name in self.names for trait in self.known.get(name, {})}):
            values = {name: self.known[name][trait] for name in self.known if trait in self.known[name]}
            seen = [values[name] for name in self.names if name in values]
            if all(re.fullmatch(r"-?\d{1,15}(\.\d+)?", value) for value in values.values()):
                mean, spread = np.mean(list(map(float, seen))), np.std(list(map(float, seen))) or 1.0
                columns.append(np.array([(float(values.get(name, mean)) - mean) / spread for name in people]))
            else:
                columns += [np.array([values.get(name) == value for name in people]) for value in sorted(set(seen))]
        return dict(zip(people, np.array(columns, np.float32).T, strict=True))

    @property
    def trait_count(self) -> int:
        return len(self.traits[self.names[0]])


def tabulate(task: Task, items: Sequence[Item], panel: Panel, inputs: np.ndarray, lengths: np.ndarray) -> Block:
    """One block of all `items`."""
    authors = [annotators_of([item]) for item in items]
    shape = (len(items), max(map(len, authors)))
    annotators_NS, given_NSC = np.full(shape, UNSEEN, np.int32), np.zeros((*shape, len(task.labels)), bool)
    traits_NSM = np.zeros((*shape, panel.trait_count), np.float32)
    for row, (item, names) in enumerate(zip(items, authors, strict=True)):
        for annotation in item.annotations:
            given_NSC[row, names.index(annotation.annotator), task.labels.index(annotation.label)] = True
        annotators_NS[row, : len(names)] = [panel.indices.get(name, UNSEEN) for name in names]
        traits_NSM[row, : len(names)] = [panel.traits.get(name, np.eye(panel.trait_count)[0]) for name in names]
    shares_NC = (given_NSC.sum(axis=1) / given_NSC.any(axis=2).sum(axis=1, keepdims=True)).astype(np.float32)
    return Block(inputs, lengths, np.ones(len(items), bool), shares_NC, annotators_NS, traits_NSM, given_NSC)


def item_vectors(vectors_NPD: np.ndarray) -> np.ndarray:
    """From the encoder's vector of each of an item's P inputs. A pair also gets its gap and its product."""
    parts = list(vectors_NPD.swapaxes(0, 1))
    if len(parts) == 2:
        parts += [np.abs(parts[0] - parts[1]), parts[0] * parts[1]]
    return np.concatenate(parts, axis=1)


def intensity_shares(task: Task, items: Sequence[Item]) -> np.ndarray:
    """Shares [N, C] in which a vote counts as its intensity over the greatest, or as 1 if it has none."""
    greatest = max(float(a.intensity or 0) for item in items for a in item.annotations) or 1.0
    shares_NC = np.zeros((len(items), len(task.labels)), np.float32)
    for row, item in enumerate(items):
        votes = {(a.annotator, a.label): float(a.intensity or greatest) / greatest for a in item.annotations}
        for (_, label), weight in votes.items():
            shares_NC[row, task.labels.index(label)] += weight / len(annotators_of([item]))
    return shares_NC


def one_random_annotation(block: Block, ids: Sequence[str], seed: int) -> Block:
    """Each item keeps one of its labels, which depends on the seed and the item's id alone."""
    labels = [np.nonzero(given_SC)[1] for given_SC in block.given]
    drawn = [own[seeds.derive(seed, item) % len(own)] for own, item in zip(labels, ids, strict=True)]
    return block._replace(shares=np.eye(block.shares.shape[1], dtype=np.float32)[drawn])


def one_annotator(block: Block, index: int) -> Block:
    """The items that this annotator labelled, with their labels alone."""
    rows, slots = np.nonzero(block.annotators == index)
    return block.take(rows)._replace(shares=block.given[rows, slots].astype(np.float32))
