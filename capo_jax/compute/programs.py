"""The programs that a cell compiles, from shapes alone, and the memory that each takes of a device."""

import dataclasses
import functools
import re
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from capo_jax.compute import gpus
from capo_jax.data import packing
from capo_jax.errors import RunError
from capo_jax.models import axes, decoding
from capo_jax.models.axes import Tree
from capo_jax.training import generation, meshes, placement
from capo_jax.training.generation import DecodeRequest
from capo_jax.training.inference import Runner, score_rows
from capo_jax.training.step import Recipe, Schedule, make_step, state_shapes

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Program:
    """On a real or a described mesh it can be compiled. On an abstract one it can be lowered, and estimated."""

    mesh: Any

    def call(self) -> tuple[Any, tuple]:
        """The jitted function, and its arguments with the shardings of a real run."""
        raise NotImplementedError

    def estimated_bytes(self) -> float:
        raise NotImplementedError

    @property
    def other_bytes(self) -> int:
        """What stays on the device meanwhile."""
        return 0

    def lowered(self) -> Any:
        (function, arguments), is_abstract = self.call(), isinstance(self.mesh, AbstractMesh)
        platforms = (axes.platform(self.mesh).replace("gpu", "cuda"),) if is_abstract else None
        with jax.sharding.use_abstract_mesh(self.mesh) if is_abstract else jax.set_mesh(self.mesh):
            return function.trace(*arguments).lower(lowering_platforms=platforms)

    @functools.cached_property
    def program(self) -> Any:
        is_described_gpu = axes.platform(self.mesh) == "gpu" and jax.default_backend() != "gpu"
        return self.lowered().compile(gpus.COMPILER_OPTIONS if is_described_gpu else None)

    def compiled_bytes(self) -> tuple[int, bool]:
        """The compiler's figure for one device, and whether the compiler accepted it."""
        try:
            memory = self.program.memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            used = re.search(r"(?:Used |required for [^(]*\()([\d.]+)([KMGT])", str(error))
            if not used:
                raise RunError(f"It does not fit. The compiler says: {str(error).splitlines()[0]}") from error
            return round(float(used[1]) * _UNITS[used[2]]) + self.other_bytes, False
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes + self.other_bytes, True


@dataclasses.dataclass(frozen=True)
class TrainStep(Program):
    recipe: Recipe
    adapters: int
    row_length: int
    contrasts: int
    mesh: Any

    def call(self) -> tuple[Any, tuple]:
        return make_step(self.recipe, self.adapters, self.mesh), self.arguments()

    def arguments(self) -> tuple:
        policy, mesh = self.recipe.policy, self.mesh
        size = self.recipe.batch_rows(self.adapters, mesh)
        rows = _batch_of(packing.empty_row(self.row_length, self.contrasts), size, mesh)
        schedule = Schedule(*(axes.placed((self.adapters,), t, (None,), mesh) for t in ("float32", *["int32"] * 3)))
        numbers = {
            name: axes.placed((self.adapters, *np.shape(own)), "float32", (None,), mesh)
            for name, own in self.recipe.objective.split()[1].items()
        }
        state = state_shapes(policy, self.adapters, mesh, self.recipe.optimizer)
        return placement.frozen_shapes(policy, mesh), state, rows, schedule, numbers

    def state_bytes(self) -> int:
        """Frozen weights, trainable weights, their gradient and the optimizer's state. This part is exact."""
        base, state, *_ = self.arguments()
        return placement.bytes_on_a_device((base, state, state.weights))

    def estimated_bytes(self) -> float:
        rows = self.rows_per_device // self.recipe.microbatches
        return self.state_bytes() + placement.pass_bytes(
            self.recipe.policy, self.mesh, rows, self.row_length, trains=True
        )

    @property
    def rows_per_device(self) -> int:
        return self.recipe.batch_rows(self.adapters, self.mesh) // meshes.batch_shards(self.mesh)


@dataclasses.dataclass(frozen=True)
class Scoring(Program):
    """The reference pass, and the likelihoods of held-out responses. `runner` holds shapes."""

    runner: Runner

    @property
    def mesh(self) -> Any:
        return self.runner.mesh

    def call(self) -> tuple[Any, tuple]:
        runner, (size, parts) = self.runner, self.runner.scoring_batch
        batch = _batch_of((packing.empty_row(runner.row_length), jnp.int32(0), jnp.float32(1)), size, self.mesh)
        return score_rows, (runner.policy, runner.base, [runner.adapter] * runner.scoring_capacity, *batch, parts)

    def estimated_bytes(self) -> float:
        runner = self.runner
        weights = placement.bytes_on_a_device((runner.base, [runner.adapter] * 2 * runner.scoring_capacity))
        return weights + placement.pass_bytes(
            runner.policy, self.mesh, runner.rows_per_device, runner.row_length, trains=False
        )


@dataclasses.dataclass(frozen=True)
class Decoding(Program):
    """The prefill and the token loop, for a batch of each annotator's `prompts`. `runner` holds shapes."""

    runner: Runner
    prompts: Sequence[Sequence[DecodeRequest]]
    steps: int

    @functools.cached_property
    def decoder(self) -> generation.Decoder:
        return self.runner.decoder(self.steps, eos=0)

    @property
    def mesh(self) -> Any:
        return self.decoder.mesh

    @functools.cached_property
    def shape(self) -> generation.Shape:
        runner = self.runner
        return self.decoder.shape(self.prompts, runner.capacity, runner.prompts_per_device, runner.row_length)

    @functools.cached_property
    def weights(self) -> Tree:
        own = self.runner.base, [self.runner.adapter] * self.shape.adapters
        return own if self.mesh == self.runner.mesh else placement.shapes_on(self.mesh, self.runner.policy.model, own)

    @property
    def other_bytes(self) -> int:
        """Weights that are copied for decoding stay where they were too."""
        own = self.runner.base, self.runner.adapter
        return 0 if self.mesh == self.runner.mesh else placement.bytes_on_a_device(own)

    def call(self) -> tuple[Any, tuple]:
        shape, decoder = self.shape, self.decoder
        dealt = [row for own in self.prompts for rows in generation.deal(own, shape) for row in rows]
        row = decoder.lay_out([], shape, generation.length_for(dealt))
        batch = _batch_of(row, shape.adapters * shape.rows, self.mesh)
        return decoding.begin, (decoder.policy, *self.weights, *batch, 0, decoding.Until(0, 0), decoder.block)

    def estimated_bytes(self) -> float:
        shape, length = self.shape, statistics.fmean(len(prompt.ids) for own in self.prompts for prompt in own)
        prompts = shape.adapters * shape.rows * shape.per_row / meshes.batch_shards(self.mesh)
        cache = prompts * self.decoder.bytes_a_prompt(length, shape.samples)
        return self.other_bytes + placement.bytes_on_a_device(self.weights) + cache


def _batch_of(row: Tree, size: int, mesh: Any) -> Tree:
    return jax.tree.map(lambda x: axes.placed((size, *x.shape), x.dtype, ("batch", *[None] * x.ndim), mesh), row)
