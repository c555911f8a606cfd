"""Scores and continuations for any number of prompts and adapters, in batches of a fixed shape."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from capo_jax.data import packing
from capo_jax.data.packing import Ids, ResponseGroup, Rows
from capo_jax.models import axes
from capo_jax.models.adapters import Policy, cue, stack
from capo_jax.models.axes import Tree, constrain
from capo_jax.models.layers import true_float32
from capo_jax.models.transformer import bucket, check_bounds
from capo_jax.progress import progress_bar
from capo_jax.training import generation, meshes, placement, scoring
from capo_jax.training.generation import Continuation, Decoder, DecodeRequest

T = TypeVar("T")

_SCORED_AT_ONCE = 8  # Adapters. The rows of a batch run a few at a time, so more would only be copied.


class Prompts(NamedTuple):
    """Each prompt is continued once at each temperature, with noise that its seed decides."""

    ids: Sequence[Ids]
    seeds: Sequence[int]
    temperatures: Sequence[float]


@dataclasses.dataclass(frozen=True)
class Runner:
    """One annotator's model, on a mesh.

    Attributes:
        between_batches: Called before each batch. It may raise, to stop the work.
        temperature: Divides the logits in `score`.
        adapters_at_once: How many LoRA adapters may share a batch. Any other kind runs alone.
        memory: The bytes of a device, unless it is a CPU.
    """

    policy: Policy
    base: Tree
    adapter: Tree
    mesh: Mesh
    row_length: int = 512
    rows_per_device: int = 2
    prompts_per_device: int = 8
    between_batches: Callable[[], None] = lambda: None
    temperature: float = 1.0
    adapters_at_once: int = 1
    memory: float | None = None

    def score(self, groups: Sequence[ResponseGroup], title: str | None = None) -> list[list[float]]:
        """The log-probability of each response of each group. Rows grow if a sequence needs it."""
        return score_together([(self, groups)], title)[0]

    def generate(
        self,
        prompts: Sequence[Ids],
        seeds: Sequence[int],
        temperatures: Sequence[float],
        max_new_tokens: int,
        eos: int,
        title: str | None = None,
        is_whole: Callable[[Ids], bool] | None = None,
    ) -> list[list[Continuation]]:
        """For each prompt, one continuation at each temperature. It ends on EOS, or as soon as it `is_whole`."""
        request = self, Prompts(prompts, seeds, temperatures)
        return generate_together([request], max_new_tokens, eos, title, is_whole)[0]

    @property
    def capacity(self) -> int:
        return self.adapters_at_once if self.adapter.keys() - {"embeddings"} == {"lora"} else 1

    @property
    def scoring_capacity(self) -> int:
        return min(self.capacity, _SCORED_AT_ONCE)

    @property
    def cue(self) -> Ids:
        """What its prompts must end with."""
        return cue() if "embeddings" in self.adapter else ()

    @property
    def scoring_batch(self) -> tuple[int, int]:
        """Its rows, and in how many parts they run."""
        per_device = self.rows_per_device * self.scoring_capacity
        parts = per_device if meshes.is_cpu(self.mesh) else self.scoring_capacity
        return per_device * meshes.batch_shards(self.mesh), parts

    def decoder(self, steps: int, eos: int, is_whole: Callable[[Ids], bool] | None = None) -> Decoder:
        """Its mesh may be another than `base` lies on."""
        place = placement.for_decoding(self.policy.model, (self.base, self.adapter), self.mesh, self.memory)
        return Decoder(self.policy, self.base, *place, steps, eos, is_whole)

    @property
    def batch_key(self) -> tuple:
        """Equal for runners that can share a batch."""
        shapes = tuple(w.shape for w in jax.tree.leaves(self.adapter))
        sizes = self.row_length, self.rows_per_device, self.prompts_per_device, self.capacity
        return self.policy, id(self.base) if self.base else None, self.mesh, shapes, sizes


def score_together(
    requests: Sequence[tuple[Runner, Sequence[ResponseGroup]]], title: str | None = None, tokens: int = 0
) -> list[list[list[Any]]]:
    """What each runner's `score` gives for its groups. With `tokens`, a response has a list of that length instead."""
    scores = [[[0.0] * len(group.responses) for group in groups] for _, groups in requests]
    wanted = {i: runner.batch_key for i, (runner, groups) in enumerate(requests) if any(g.responses for g in groups)}
    chunks = [own for alike in _by_value(wanted) for own in _chunks(alike, requests[alike[0]][0].scoring_capacity)]
    with progress_bar(title if len(chunks) > 1 else None, len(chunks)) as advance:
        for indices in chunks:
            for member, group, first, values in _score([requests[index] for index in indices], title, tokens):
                scores[indices[member]][group][first : first + len(values)] = values
            advance()
    return scores


def generate_together(
    requests: Sequence[tuple[Runner, Prompts]],
    max_new_tokens: int,
    eos: int,
    title: str | None = None,
    is_whole: Callable[[Ids], bool] | None = None,
) -> list[list[list[Continuation]]]:
    """What each runner's `generate` gives for its prompts."""
    numbers = itertools.count()
    prompts = [
        [DecodeRequest(next(numbers), *pair, tuple(own.temperatures)) for pair in zip(own.ids, own.seeds, strict=True)]
        for _, own in requests
    ]
    wanted = {i: (runner.batch_key, len(own.temperatures)) for i, (runner, own) in enumerate(requests) if own.ids}
    outputs: dict[int, list[Continuation]] = {}
    for alike in _by_value(wanted):
        runners = [requests[index][0] for index in alike]
        decoder = runners[0].decoder(max_new_tokens, eos, is_whole)
        outputs |= _generate(decoder, runners, [prompts[index] for index in alike], title)
    return [[outputs[prompt.id] for prompt in own] for own in prompts]


@functools.partial(jax.jit, static_argnames=("policy", "parts", "tokens"))
@true_float32()
def score_rows(
    policy: Policy,
    base: Tree,
    adapters: Sequence[Tree],
    rows: Rows,
    adapter_B: Any,
    temperature_B: Any,
    parts: int,
    tokens: int = 0,
) -> jax.Array:
    """Log-probabilities [B, R], or [B, R, `tokens`], of `parts` that run one after another. An empty one is skipped."""
    stacked, last = stack(adapters), (tokens,) * bool(tokens)

    def score(rows: Rows, adapter_B: jax.Array, temperature_B: jax.Array) -> jax.Array:
        logprobs_BS = scoring.scored_logprobs(policy, policy.variables(base, stacked, adapter_B), rows, temperature_B)
        return scoring.by_token(logprobs_BS, rows, tokens) if tokens else scoring.summed(logprobs_BS, rows)

    def of_part(part: tuple) -> jax.Array:
        return jax.lax.cond(part[0].lengths.any(), lambda: score(*part), lambda: jnp.zeros(part[0].last.shape + last))

    logprobs_PbR = jax.lax.map(of_part, meshes.microbatches((rows, adapter_B, temperature_B), parts))
    return constrain(logprobs_PbR.reshape(rows.lengths.shape + last), None, None, *[None] * len(last))


class _Piece(NamedTuple):
    """As many of a group's responses as fit a row, from number `first` on."""

    group: int
    first: int
    part: ResponseGroup


def _score(
    requests: Sequence[tuple[Runner, Sequence[ResponseGroup]]], title: str | None, tokens: int
) -> Iterator[tuple[int, int, int, list[float]]]:
    """(request, group, first response, log-probabilities). A batch is read only once the next is under way."""
    runner, mesh = requests[0][0], requests[0][0].mesh
    length = _row_length(runner, [group for _, groups in requests for group in groups])
    rows = [(member, row) for member, (_, groups) in enumerate(requests) for row in _rows_of(groups, length)]
    # Spare places hold a copy, so that one program serves any number of adapters.
    adapters = [own.adapter for own, _ in requests] + [runner.adapter] * (runner.scoring_capacity - len(requests))
    size, parts = runner.scoring_batch
    order = np.arange(size).reshape(parts, -1).T.ravel()  # Which row each slot holds, so that parts fill in turn.

    def start(batch: list[tuple[int, list[_Piece]]]) -> jax.Array:
        local: list = [batch[row] if row < len(batch) else (0, []) for row in order[meshes.local_slots(size, mesh)]]
        arrays = (
            packing.stack(packing.lay_out([piece.part for piece in row], length) for _, row in local),
            np.array([member for member, _ in local], np.int32),
            np.array([requests[member][0].temperature for member, _ in local], np.float32),
        )
        with jax.set_mesh(mesh):
            placed = meshes.put_batch(arrays, size, mesh)
            return score_rows(runner.policy, runner.base, adapters, *placed, parts, tokens)

    started = ((batch, start(batch)) for batch in _watched(_chunks(rows, size), runner, title))
    for (batch, logprobs_BR), _ in itertools.pairwise(itertools.chain(started, [([], jnp.nan)])):
        for (member, row), logprobs_R in zip(batch, np.asarray(logprobs_BR).tolist(), strict=False):
            values = iter(logprobs_R)
            for piece in row:
                yield member, piece.group, piece.first, list(itertools.islice(values, len(piece.part.responses)))


def _row_length(runner: Runner, groups: Sequence[ResponseGroup]) -> int:
    sequences = [group.prompt + response for group in groups for response in group.responses]
    longest = max(map(len, sequences))
    check_bounds(runner.policy.model.arch, np.array(list(map(max, sequences))), longest)
    return runner.row_length if longest <= runner.row_length else bucket(longest + runner.row_length // 2)


def _rows_of(groups: Sequence[ResponseGroup], length: int) -> list[list[_Piece]]:
    pieces = []
    for index, group in enumerate(groups):
        first = 0
        for part in packing.split(group, length):
            pieces.append(_Piece(index, first, part))
            first += len(part.responses)
    return [[pieces[i] for i in row] for row in packing.assign([piece.part for piece in pieces], length)]


def _generate(
    decoder: Decoder, runners: Sequence[Runner], prompts: Sequence[Sequence[DecodeRequest]], title: str | None
) -> dict[int, list[Continuation]]:
    """By the prompt's id. `prompts` holds each runner's."""
    first, every = runners[0], [prompt.ids for own in prompts for prompt in own]
    check_bounds(first.policy.model.arch, np.array(list(map(max, every))), max(map(len, every)) + decoder.steps)
    shape = decoder.shape(prompts, first.capacity, first.prompts_per_device, first.row_length)
    shares = [
        (runner.adapter, rows)
        for runner, own in zip(runners, prompts, strict=True)
        for rows in generation.deal(own, shape)
    ]
    length = generation.length_for([row for _, rows in shares for row in rows])

    def moved(weights: Tree) -> Tree:
        if decoder.mesh == first.mesh:
            return weights
        return meshes.resharded(weights, axes.shardings(placement.shapes_on(decoder.mesh, first.policy.model, weights)))

    decoder = dataclasses.replace(decoder, base=moved(decoder.base))
    outputs: dict[int, list[Continuation]] = {}
    for batch in _watched(_chunks(shares, shape.adapters), first, title):
        batch += [(first.adapter, [[]] * shape.rows)] * (shape.adapters - len(batch))
        in_turn = [rows[index] for index in range(shape.rows) for _, rows in batch]
        outputs |= decoder(moved([adapter for adapter, _ in batch]), in_turn, shape, length)
    return outputs


def _by_value(keys: dict[int, Any]) -> list[list[int]]:
    """The indices that have each key."""
    indices = collections.defaultdict(list)
    for index, key in keys.items():
        indices[key].append(index)
    return list(indices.values())


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _watched(batches: Sequence[T], runner: Runner, title: str | None) -> Iterator[T]:
    with progress_bar(title, len(batches)) as advance:
        for batch in batches:
            runner.between_batches()
            yield batch
            advance()
