"""The host's side of decoding: the shape of a batch, prompts in and continuations out.

Shapes are as in `models/decoding.py`.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from capo_jax.data import packing
from capo_jax.data.packing import Ids, ResponseGroup
from capo_jax.models import decoding
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.decoding import PromptTrees, Texts, Until
from capo_jax.models.transformer import count_parameters, declare
from capo_jax.training import meshes

_MOST_GROWTH = 32  # How many times `prompts_per_device` a batch may hold.
_PROMPTS_A_ROW = (5, 4, 3)  # More would share more of the instruction, but each text attends over its whole row.

_CPU_BLOCK = 16  # A CPU reads only the blocks of the cache that are filled. An accelerator reads all, with no loop.
_STEPS_A_LOOK = 4
_NARROWINGS = (2, 8)  # By what factors a batch shrinks on a CPU, as its texts end.
_WORTH_NARROWING = 1e11  # Parameters x texts x steps. Below it, compiling another shape takes longer than it saves.


class DecodeRequest(NamedTuple):
    """It is continued once at each temperature. `id` is the caller's."""

    id: int
    ids: Ids
    seed: int
    temperatures: tuple[float, ...]


class Continuation(NamedTuple):
    ids: Ids  # Without EOS.
    stopped: bool  # Whether it came to an end before the limit.


class Shape(NamedTuple):
    """Of a batch. Each adapter has `rows` rows of `per_row` prompts."""

    adapters: int
    rows: int
    per_row: int
    samples: int


Row = list[DecodeRequest]


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A text ends on `eos`, after `steps` tokens, or as soon as it `is_whole`. A device has `cache_bytes` for them."""

    policy: Policy
    base: Tree
    mesh: Mesh
    cache_bytes: float
    steps: int
    eos: int
    is_whole: Callable[[Ids], bool] | None = None

    def shape(
        self, prompts: Sequence[Sequence[DecodeRequest]], adapters: int, per_device: int, row_length: int
    ) -> Shape:
        """One shape for the `prompts` of all adapters: at least `per_device` of them, and more if there is room."""
        length = statistics.fmean(len(prompt.ids) for own in prompts for prompt in own)
        shards, samples = meshes.batch_shards(self.mesh), len(prompts[0][0].temperatures)
        fitting = self.cache_bytes / self.bytes_a_prompt(length, samples)
        room = shards * int(np.clip(fitting, per_device, _MOST_GROWTH * per_device))
        of_each = max(_even_share(max(map(len, prompts)), room), shards * per_device)
        together = _even_share(len(prompts), min(adapters, room // of_each))
        widths = (min(width, max(row_length // length, 1)) for width in _PROMPTS_A_ROW)
        options = (_round_up(math.ceil(of_each / width), shards) for width in widths)
        rows = min(options, key=lambda count: _round_up(of_each, count))
        return Shape(together, rows, math.ceil(of_each / rows), samples)

    def bytes_a_prompt(self, prompt_length: float, samples: int) -> float:
        """Its cache and its scratch space on a device, roughly."""
        arch, width, tensor = (
            self.policy.model.arch,
            np.dtype(self.policy.model.dtype).itemsize,
            self.mesh.shape["tensor"],
        )
        heads = arch.kv_heads if arch.kv_heads % tensor else arch.kv_heads // tensor
        key_and_value = 4 + width  # Keys are always float32.
        cache = key_and_value * arch.layers * heads * arch.head_width * (prompt_length + samples * self.steps)
        return cache + 4 * (2 * samples * arch.vocab_size + 3 * prompt_length * arch.mlp_width / tensor)

    @property
    def block(self) -> int:
        return _CPU_BLOCK if meshes.is_cpu(self.mesh) else self.steps

    def __call__(
        self, adapters: list[Tree], rows: Sequence[Row], shape: Shape, row_length: int
    ) -> dict[int, list[Continuation]]:
        """By the prompt's id. Row i is adapter i mod A's."""
        local = [self.lay_out(rows[slot], shape, row_length) for slot in meshes.local_slots(len(rows), self.mesh)]
        with jax.set_mesh(self.mesh):
            batch = meshes.put_batch([packing.stack(part) for part in zip(*local, strict=True)], len(rows), self.mesh)
            ended = self._decode(adapters, *batch)
        return {p.id: [ended[p.id * shape.samples + s] for s in range(shape.samples)] for row in rows for p in row}

    def lay_out(self, prompts: Row, shape: Shape, row_length: int) -> tuple[PromptTrees, Texts]:
        row = packing.lay_out([ResponseGroup(prompt.ids, ((),)) for prompt in prompts], row_length)

        def of_texts(values: Sequence, dtype: type = np.int32) -> np.ndarray:
            """From a value for each prompt, or for each of its texts."""
            full: np.ndarray = np.zeros((shape.per_row, shape.samples), dtype)
            for slot, value in enumerate(values):
                full[slot] = value
            return full.ravel()

        samples_S = np.arange(shape.samples)
        return PromptTrees(row.tokens, row.positions, row.reach), Texts(
            tokens=np.zeros((shape.per_row * shape.samples, self.steps), np.int32),
            live=of_texts([True] * len(prompts), bool),
            ids=of_texts([1 + prompt.id * shape.samples + samples_S for prompt in prompts]) - 1,
            prompt_ends=of_texts(row.last[: len(prompts)]),
            seeds=of_texts([prompt.seed for prompt in prompts]),
            samples=np.tile(samples_S, shape.per_row).astype(np.int32),
            temperatures=of_texts([prompt.temperatures for prompt in prompts], np.float32),
        )

    def _decode(self, adapters: list[Tree], trees: PromptTrees, texts: Texts) -> dict[int, Continuation]:
        """By the text's id. The device stops only where the batch can narrow, or the host must read the texts."""
        model, narrower = (self.policy, self.base, adapters), self._narrower_sizes(*texts.live.shape)

        def until(step: int) -> Until:
            last = self.steps - 1
            return Until(min(step + _STEPS_A_LOOK, last) if self.is_whole else last, narrower[0] if narrower else 0)

        state = decoding.begin(*model, trees, texts, self.eos, until(0), self.block)
        ended: dict[int, Continuation] = {}
        while True:
            step, texts = jax.device_get((state.step, state.texts))
            chosen = texts.tokens[..., : step + 1].reshape(texts.ids.size, -1).tolist()
            for text, ids in zip(texts.ids.ravel().tolist(), chosen, strict=True):
                if text >= 0 and text not in ended and (found := self._ending(tuple(ids))):
                    ended[text] = found
            live_BQ = texts.live & ~np.isin(texts.ids, list(ended))
            if not live_BQ.any():
                return ended
            state = state._replace(texts=state.texts._replace(live=meshes.put_replicated(live_BQ, self.mesh)))
            if narrower and live_BQ.sum(axis=1).max() <= narrower[0]:
                kept = narrower.pop(0)
                state = decoding.extend_fewer(*model, state, self.eos, until(int(step)), kept)
            else:
                state = decoding.extend(*model, state, self.eos, until(int(step)))

    def _narrower_sizes(self, rows: int, texts: int) -> list[int]:
        """Texts in a row. On an accelerator a step takes about as long for few texts as for many."""
        work = count_parameters(declare(self.policy.model)) * rows * texts * self.steps
        if not meshes.is_cpu(self.mesh) or work < _WORTH_NARROWING:
            return []
        return [texts // factor for factor in _NARROWINGS if texts >= factor]

    def _ending(self, ids: Ids) -> Continuation | None:
        """None if the text goes on."""
        text, is_whole = ids[: ids.index(self.eos)] if self.eos in ids else ids, self.is_whole
        if is_whole and is_whole(text):
            return Continuation(next(text[:end] for end in range(len(text) + 1) if is_whole(text[:end])), True)
        return Continuation(text, self.eos in ids) if self.eos in ids or len(ids) == self.steps else None


def deal(prompts: Sequence[DecodeRequest], shape: Shape) -> list[list[Row]]:
    """One adapter's rows for each batch. In each round the longest prompt goes to the shortest row."""
    rows: list[Row] = [[] for _ in range(_round_up(math.ceil(len(prompts) / shape.per_row), shape.rows))]
    by_length = sorted(prompts, key=lambda prompt: -len(prompt.ids))
    for start in range(0, len(prompts), len(rows)):
        rows.sort(key=_size)
        for row, prompt in zip(rows, by_length[start:], strict=False):
            row.append(prompt)
    return [rows[start : start + shape.rows] for start in range(0, len(rows), shape.rows)]


def length_for(rows: Sequence[Row]) -> int:
    """Token slots that hold any of the rows."""
    return _round_up(max(map(_size, rows)), 16)


def _size(row: Row) -> int:
    return ResponseGroup((), tuple(prompt.ids for prompt in row)).size


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of `total` that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
