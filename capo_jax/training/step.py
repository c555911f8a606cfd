"""The training step. Adapters share a batch and a compile, and nothing else.

Each has its own loss normalisation, clipping, step count and schedule, so it ends as it would alone.

Shapes: A adapters, B rows of the global batch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from capo_jax.data.packing import AnyRows
from capo_jax.models import axes
from capo_jax.models.axes import Tree
from capo_jax.models.layers import true_float32
from capo_jax.training import meshes, optimizers
from capo_jax.training.objectives import PAIR_METRICS
from capo_jax.training.optimizers import ADAM, OptimizerState, Rule

Metrics = dict[str, jax.Array]


class Trainable(Protocol):
    """What is trained: a language model's `Policy`, or a classifier. It is hashable, and holds no weights."""

    def declare(self, count: int = 1) -> Tree:
        """Shapes and logical axes of `count` adapters."""

    def rates(self, path: tuple[str, ...], ndim: int) -> tuple[float, float]:
        """One weight's shares of the learning rate and of the weight decay."""

    def __hash__(self) -> int: ...


Trained = TypeVar("Trained", bound=Trainable)


class Loss(Protocol):
    """A dataclass. `sums` and `counts` give a figure for each row [B]."""

    def sums(self, policy: Any, base: Tree, weights: Tree, rows: AnyRows, adapter_B: jax.Array) -> Metrics:
        """Over the row's targets. "loss" is trained on, and the rest are watched."""

    def counts(self, rows: AnyRows) -> Metrics:
        """At least "tokens". "paired" counts the targets that PAIR_METRICS are averaged over.

        A count of "length" comes back in the field of that name, as its mean over the adapter's targets.
        """

    def split(self) -> tuple["Loss", dict[str, Any]]:
        """The part that is compiled, and the fields that the program takes as inputs."""

    def __hash__(self) -> int: ...

    def reports(self, metric: str) -> bool:
        """Whether a figure of the compiled part means anything for this loss."""


class State(NamedTuple):
    """The adapter axis is first in every array, and the weights are float32."""

    weights: Tree
    optimizer: OptimizerState


# The share of the peak learning rate, from the share of the steps after warm-up that remain.
SCHEDULES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda remaining: remaining,
    "cosine": lambda remaining: (1 - jnp.cos(jnp.pi * remaining)) / 2,
    "constant": jnp.ones_like,
}


class Schedule(NamedTuple):
    """Linear warm-up, then decay. It is an input, so a new learning rate or schedule needs no compile."""

    peak: Any  # [A], like the others: arrays, or their shapes.
    warmup_steps: Any
    steps: Any
    decay: Any = 0  # A place in SCHEDULES.

    def learning_rate(self, step: jax.Array) -> jax.Array:
        rising = (step + 1) / (self.warmup_steps + 1)
        remaining = jnp.minimum((self.steps - step) / jnp.maximum(self.steps - self.warmup_steps, 1), 1)
        falling = jnp.stack([share(remaining) for share in SCHEDULES.values()])[self.decay]
        return self.peak * jnp.minimum(rising, falling)


@dataclasses.dataclass(frozen=True)
class Recipe(Generic[Trained]):
    """All that the step depends on, besides shapes and its schedule."""

    policy: Trained
    objective: Loss
    rows_per_adapter: int = 1
    microbatches: int = 1
    clip_norm: float = 1.0
    weight_decay: float = 0.0
    optimizer: Rule = ADAM

    def batch_rows(self, adapters: int, mesh: Mesh) -> int:
        """Rows in the global batch, after empty ones are added to fill all devices and microbatches."""
        multiple = meshes.batch_shards(mesh) * self.microbatches
        return math.ceil(adapters * self.rows_per_adapter / multiple) * multiple


def fresh_state(weights: Tree, optimizer: Rule = ADAM) -> State:
    return State(weights, jax.vmap(functools.partial(optimizers.initial, optimizer))(weights))


@functools.cache
def state_shapes(policy: Trainable, adapters: int, mesh: Mesh, optimizer: Rule = ADAM) -> State:
    weights = axes.place(policy.declare(adapters), jnp.float32, mesh)
    return State(weights, optimizers.state_shapes(optimizer, weights, mesh))


def gradients(
    recipe: Recipe, base: Tree, weights: Tree, rows: AnyRows, numbers: Mapping[str, jax.Array] | None = None
) -> tuple[Tree, Metrics]:
    """The gradient of each adapter's mean loss over its targets in the global batch, and metrics [A].

    `numbers` give each adapter its own value of some of the objective's fields.
    """
    policy, adapters, size = recipe.policy, len(jax.tree.leaves(weights)[0]), len(rows.is_target)
    adapter_B = jnp.minimum(jnp.arange(size) // recipe.rows_per_adapter, adapters - 1)

    def totals(values_B: jax.Array, adapter_B: jax.Array) -> jax.Array:
        return jnp.where(adapter_B == jnp.arange(adapters)[:, None], values_B, 0).sum(axis=1)

    # Counted before the batch is split, so that microbatches add sums and never average averages.
    targets_A = jnp.maximum(totals(rows.is_target.sum(axis=1), adapter_B), 1)
    counts = {name: totals(counts_B, adapter_B) for name, counts_B in recipe.objective.counts(rows).items()}
    paired_A, inputs = jnp.maximum(counts.pop("paired", 0), 1), dict(numbers or {})
    if "length" in counts:
        inputs["length"] = jnp.maximum(counts.pop("length"), 1) / targets_A

    @functools.partial(jax.grad, has_aux=True)
    def of_part(weights: Tree, rows: AnyRows, adapter_B: jax.Array) -> tuple[jax.Array, Metrics]:
        own = {name: values_A[adapter_B] for name, values_A in inputs.items()}
        objective, place_B = dataclasses.replace(cast(Any, recipe.objective), **own), adapter_B * (not is_by_row)
        metrics = {
            name: totals(sums_B, adapter_B) / (paired_A if name in PAIR_METRICS else targets_A)
            for name, sums_B in objective.sums(policy, base, weights, rows, place_B).items()
        }
        return metrics["loss"].sum(), metrics

    is_by_row = recipe.microbatches == size and adapters > 1
    grads, metrics = _accumulate(of_part, recipe.microbatches, is_by_row, weights, rows, adapter_B)
    return grads, metrics | counts


def _accumulate(function: Callable, parts: int, is_by_row: bool, weights: Tree, *batch: Tree) -> Tree:
    """The sum of `function` over microbatches, each of which takes rows from every device.

    One with no target, as when an adapter has finished before the others, is skipped. One that `is_by_row` is given
    only its own adapter, so that its cost does not grow with their number.
    """
    if parts == 1:
        return function(weights, *batch)

    split, function = meshes.microbatches(batch, parts), jax.jit(function)  # So that it is traced only once.

    def inputs(rows: AnyRows, adapter_B: jax.Array) -> tuple:
        return jax.tree.map(lambda w: w[adapter_B], weights) if is_by_row else weights, rows, adapter_B

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *inputs(*jax.tree.map(lambda x: x[0], split))))

    def add(total: Tree, part: Tree) -> tuple[Tree, None]:
        grads, metrics = jax.lax.cond(part[0].is_target.any(), lambda: function(*inputs(*part)), lambda: zeros)
        join = (lambda whole, own: whole.at[part[1]].add(own)) if is_by_row else jnp.add
        return (jax.tree.map(join, total[0], grads), jax.tree.map(jnp.add, total[1], metrics)), None

    return jax.lax.scan(add, (jax.tree.map(jnp.zeros_like, weights), zeros[1]), split)[0]


def update(recipe: Recipe, state: State, grads: Tree, schedule: Schedule) -> tuple[State, Metrics]:
    """One adapter's update, with clipping and AdamW's weight decay. After its last step, its state stays as it is."""
    step, norm = state.optimizer.count, optax.tree.norm(grads)
    learning_rate = schedule.learning_rate(step)
    clipped = optax.tree.scale(jnp.minimum(1.0, recipe.clip_norm / norm), grads)
    changes, optimizer = optimizers.updates(recipe.optimizer, learning_rate, clipped, state.optimizer, state.weights)

    def move(path: tuple, weight: jax.Array, change: jax.Array) -> jax.Array:
        pace, decay = recipe.policy.rates(tuple(part.key for part in path), weight.ndim)
        return weight + pace * (change - learning_rate * recipe.weight_decay * decay * weight)

    moved = State(jax.tree.map_with_path(move, state.weights, changes), optimizer)
    state = optax.tree.where(step < schedule.steps, moved, state)
    return state, {"grad_norm": norm, "learning_rate": learning_rate}


def make_step(recipe: Recipe, adapters: int, mesh: Mesh) -> jax.stages.Wrapped:
    """(base, state, rows, schedule, numbers) -> (state, metrics). Call it under `jax.set_mesh(mesh)`.

    `numbers` are each adapter's, as `split` gives them, so recipes that differ only in them get the same program.
    """
    return _make_step(dataclasses.replace(recipe, objective=recipe.objective.split()[0]), adapters, mesh)


@functools.cache
def _make_step(recipe: Recipe, adapters: int, mesh: Mesh) -> jax.stages.Wrapped:
    @true_float32()
    def train_step(base: Tree, state: State, rows: AnyRows, schedule: Schedule, numbers: Tree) -> tuple[State, Metrics]:
        grads, metrics = gradients(recipe, base, state.weights, rows, numbers)
        grads = jax.lax.with_sharding_constraint(grads, state_shardings.weights)
        state, update_metrics = jax.vmap(functools.partial(update, recipe))(state, grads, schedule)
        return state, metrics | update_metrics

    state_shardings = axes.shardings(state_shapes(recipe.policy, adapters, mesh, recipe.optimizer))
    return jax.jit(train_step, donate_argnames="state", out_shardings=(state_shardings, axes.replicated(mesh)))
