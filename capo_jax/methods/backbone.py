"""A model as a step names it, and the same on a mesh. Nothing is loaded until it is needed."""

import dataclasses
import functools
import importlib
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.console import log
from capo_jax.data import chat
from capo_jax.data.encoding import Codec
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError, unknown
from capo_jax.models import axes, transformer
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.sources import ENCODERS, Source
from capo_jax.models.tokenizer import fingerprint, train_tokenizer
from capo_jax.models.weights import load_weights
from capo_jax.steps.description import stand_in
from capo_jax.steps.step import Value
from capo_jax.steps.store import Context
from capo_jax.training import attention_check, hosts, meshes, placement, watchdog
from capo_jax.training.execution import Execution
from capo_jax.training.inference import Runner
from capo_jax.training.loop import Trainer
from capo_jax.training.step import Loss, Recipe

_SIZE = re.compile(r"-(\d+(\.\d+)?[mb]|nano|micro|tiny|small|hf)(?=-|$)", re.I)
_ADAPTERS_ON_A_CPU = 8  # That decode at once. More fill no core further, and each has to be compiled in.
_PARAMETERS_ON_A_CPU = 5e8
_loaded: dict[tuple, Tree] = {}


def presets() -> Any:
    """The module `configs/presets.py`."""
    return importlib.import_module("capo_jax.configs.presets")


def find_source(name: str, revision: str = "") -> Source:
    sizes = presets().PRESETS
    if name in sizes:
        return Source(name, sizes[name], revision)
    if os.path.isdir(os.path.expanduser(name)):
        name = os.path.abspath(os.path.expanduser(name))
    elif "/" not in name:
        hint = unknown("preset", name, sizes)
        raise CapoError(f"The model {name!r} is not a folder, or a hub name such as owner/model. {hint}")
    return Source(name, revision=revision)


def family_of(name: str) -> str:
    """The pretraining series. Unless it is a known one, the name without its size."""
    if name in presets().PRESETS:
        return f"{_SIZE.sub('', name)} (from scratch)"
    known = (family for pattern, family in presets().FAMILIES.items() if re.fullmatch(pattern, name))
    return next(known, _SIZE.sub("", os.path.basename(name.rstrip("/"))))


def unload() -> None:
    """Frees the weights that are kept for the next cell."""
    _loaded.clear()


@functools.cache
def _lora_drawer(policy: Policy, mesh: Mesh) -> Callable:
    return jax.jit(policy.initial_lora, out_shardings=axes.shardings(axes.place(policy.declare(), jnp.float32, mesh)))


def execution_of(config: ConfigDict) -> Execution:
    return Execution(
        mesh=(config.mesh.data, config.mesh.fsdp, config.mesh.tensor),
        remat=config.model.remat,
        attention=config.model.attention,
        microbatches=config.batch.microbatches,
        adapters=config.batch.adapters,
        checkpoint_every=config.train.checkpoint_every,
        checkpoint_minutes=config.train.checkpoint_minutes,
        eval_every=config.train.eval_every,
        rows_per_device=config.eval.rows_per_device,
        prompts_per_device=config.eval.prompts_per_device,
        row_length=config.batch.row_length,
        contrast_slots=config.capo.max_contrasts,
    )


class Model(Value):
    """A model's weights, and the way that they are tuned.

    Attributes:
        rank: Of LoRA. Zero tunes all weights.
        seed: Of the weights of a preset.
    """

    source: Source
    dtype: str = "float32"
    rank: int = 0
    alpha: float = 0.0
    targets: tuple[str, ...] = ()
    seed: int = 0
    is_encoder: bool = False

    @classmethod
    def of(cls, config: ConfigDict, source: Source, devices: tuple[Any, ...] | None = None) -> Self:
        dtype, lora = config.model.dtype, config.lora
        if dtype == "auto":
            dtype = "float32" if (devices or jax.devices())[0].platform == "cpu" else "bfloat16"
        model = cls(source, dtype, seed=0 if source.preset is None else config.seed)
        tuning = {"rank": lora.rank, "alpha": lora.alpha, "targets": tuple(lora.targets)}
        return dataclasses.replace(model, **tuning) if lora.rank else model

    def on(self, context: Context) -> "Backbone":
        return context.once(self, lambda: Backbone(self, context.execution))


class LanguageModel(Value):
    """A model with the codec that gives it its ids."""

    model: Model
    codec: Codec

    @functools.cached_property
    def codec_digest(self) -> str:
        return storage.digest(self.description[0]["codec"])

    def on(self, context: Context) -> "Backbone":
        return self.model.on(context)


@stand_in.register
def _(source: Source) -> dict[str, Any]:
    """Wherever its files lie. The name stands for the weights of one that is dry, so that they are never fetched."""
    built = source.build(ENCODERS) if source.is_encoder else source.build()
    weights = "" if source.preset is not None else source.title if source.dry else source.fingerprint
    tokenizer = fingerprint(source.load_tokenizer()) if source.is_encoder else ""
    return {"family": type(built), "architecture": built.arch, "weights": weights, "tokenizer": tokenizer}


@stand_in.register
def _(codec: Codec) -> dict[str, Any]:
    own = {field.name: getattr(codec, field.name) for field in dataclasses.fields(codec)}
    return own | {"type": Codec, "tokenizer": fingerprint(codec.tokenizer)}


@dataclasses.dataclass(frozen=True)
class Backbone:
    """`devices` are all of JAX's, unless given."""

    model: Model
    execution: Execution = Execution()  # noqa: RUF009
    devices: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, config: ConfigDict, source: Source, devices: tuple[Any, ...] | None = None) -> Self:
        return cls(Model.of(config, source, devices), execution_of(config), devices)

    @property
    def source(self) -> Source:
        return self.model.source

    @functools.cached_property
    def mesh(self) -> Mesh:
        if self.execution.described:
            return self.execution.described[0]
        sizes = self.mesh_sizes(len(self.devices or jax.devices()), self.memory)
        return meshes.make_mesh(**sizes, devices=self.devices)

    def mesh_sizes(self, devices: int, memory: float | None) -> dict[str, Any]:
        """Those of the config. If it leaves them open, a frozen base stays whole on each device where it fits."""
        sizes = dict(zip(axes.MESH_AXES, self.execution.mesh, strict=True))
        if devices == 1 or sizes["data"] or sizes["fsdp"] or not self.model.rank:
            return sizes
        weight_bytes = self.parameters["total"] * jnp.dtype(self.model.dtype).itemsize / sizes["tensor"]
        return sizes | {"fsdp": 1} if placement.fits_whole(weight_bytes, memory) else sizes

    @functools.cached_property
    def memory(self) -> float | None:
        if self.execution.described:
            return self.execution.described[1]
        return placement.memory_of((self.devices or jax.local_devices())[0])

    @functools.cached_property
    def policy(self) -> Policy:
        model, remat = self.model, self.execution.remat is True
        if model.is_encoder:
            return Policy(self.source.build(ENCODERS, remat=remat))
        built = self.source.build(dtype=jnp.dtype(model.dtype), remat=remat)
        return Policy(built, model.rank, model.alpha, model.targets, fused=self.execution.attention == "fused")

    def _checked(self, policy: Policy) -> Policy:
        """With the attention kernel that these devices bear out. It runs on them, and all hosts must come here."""
        shape = attention_check.Shape.of(policy.model, self.execution.row_length)
        return dataclasses.replace(
            policy, fused=attention_check.uses_kernel(self.execution.attention, shape, self.mesh)
        )

    @functools.cached_property
    def parameters(self) -> dict[str, int]:
        return {
            "total": transformer.count_parameters(transformer.declare(self.policy.model)),
            "non_embedding": transformer.count_non_embedding(self.policy.model),
            "trainable": transformer.count_parameters(self.policy.declare()),
        }

    def load(self, dtype: Any) -> Tree:
        log.info("Loading %s", self.source.title)
        if not self.model.is_encoder:
            unload()
        with watchdog.unlimited():
            return load_weights(self.source, self.policy.model, jnp.dtype(dtype), self.mesh, self.model.seed)

    @functools.cached_property
    def frozen(self) -> Tree:
        """The weights under the adapters. Full tuning has none."""
        return self.pretrained if self.policy.rank else {}

    @property
    def pretrained(self) -> Tree:
        """The last model to be loaded stays, for the cells that share it. One that is tuned whole needs the room."""
        weights = self.source.fingerprint if self.source.preset is None else self.model.seed
        key = type(self.policy.model), self.policy.model.arch, self.model.dtype, self.mesh, weights
        if key not in _loaded:
            _loaded[key] = self.load(self.model.dtype)
        return _loaded[key] if self.policy.rank else _loaded.pop(key)

    def initial_adapter(self, seed: int) -> Tree:
        if self.policy.rank:
            return _lora_drawer(self.policy, self.mesh)(seed)
        return axes.as_adapter({"params": self.load(jnp.float32)}, self.policy.declare(), self.mesh)

    def adapters_at_once(self, rows: int = 1) -> int:
        """With so many `rows` each. Whole models take their turns."""
        own = self.execution
        if not self.model.rank or own.adapters:
            return own.adapters if self.model.rank else 1
        return placement.adapters_that_fit(self.policy, self.mesh, self.memory, rows, own.row_length, own.microbatches)

    def recipe(self, objective: Loss, adapters: int, rows: int, *update: Any) -> Recipe:
        """By default an accelerator takes the whole batch at once. One row fills a CPU, and more only take memory."""
        parts = self.execution.microbatches
        if not parts and meshes.is_cpu(self.mesh):
            parts = math.ceil(adapters * rows / meshes.batch_shards(self.mesh))
        recipe = Recipe(self.policy, objective, rows, parts or 1, *update)
        if self.execution.remat != "auto":
            return recipe
        at_once = recipe.batch_rows(adapters, self.mesh) // meshes.batch_shards(self.mesh) // recipe.microbatches
        size = adapters, at_once, self.execution.row_length
        return dataclasses.replace(
            recipe, policy=placement.with_needed_remat(self.policy, self.mesh, self.memory, *size)
        )

    def trainer(self, recipe: Recipe, base: Tree) -> Trainer:
        if isinstance(recipe.policy, Policy):
            recipe = dataclasses.replace(recipe, policy=self._checked(recipe.policy))
        return Trainer(recipe, base, self.mesh, self.execution.checkpoint_every, self.execution.checkpoint_minutes)

    @functools.cached_property
    def adapters_in_a_batch(self) -> int:
        """That is scored or decoded."""
        return min(self.adapters_at_once(), _ADAPTERS_ON_A_CPU) if meshes.is_cpu(self.mesh) else self.adapters_at_once()

    @property
    def steps_that_infer(self) -> int:
        """The size of a group that scores or decodes. It saves nothing until it ends, so on a CPU it is kept short."""
        short = max(self.adapters_in_a_batch, int(_PARAMETERS_ON_A_CPU / self.parameters["total"]))
        return min(self.adapters_at_once(), short) if meshes.is_cpu(self.mesh) else self.adapters_at_once()

    def runner(self, adapter: Tree, interruptible: bool = True) -> Runner:
        """`adapter` is {} for the untrained model."""
        return Runner(
            self._checked(self.policy),
            self.frozen if adapter else self.pretrained,
            adapter,
            self.mesh,
            self.execution.row_length,
            self.execution.rows_per_device,
            self.execution.prompts_per_device,
            hosts.stop_if_asked if interruptible else watchdog.note_progress,
            adapters_at_once=self.adapters_in_a_batch,
            memory=self.memory,
        )

    def mends(self, codec: Codec) -> list[str]:
        """Where the model's files are not taken at their word."""
        model = self.policy.model
        is_untied = model.arch != model.read_config(self.source.config)
        return [*codec.mends, *["a head of its own"] * is_untied]


def make_tokenizer(source: Source, texts: Iterable[str]) -> Any:
    """The model's own. A preset has none, so one is trained on `texts`."""
    vocab_size = source.build().arch.vocab_size  # Reads config.json first, whose errors say more.
    return source.load_tokenizer() if source.preset is None else train_tokenizer(texts, vocab_size)


def make_codec(source: Source, tokenizer: Any, task: Task, template: bool | str, *limits: int) -> Codec:
    """The last arguments are those that `codec_options` gives."""
    if tokenizer.eos_token_id is None:
        raise CapoError(f"The tokenizer of {source.name} has no EOS token, so a response cannot end.")
    return Codec(tokenizer, task, chat.uses_template(template, tokenizer, source.config), *limits)


def codec_options(config: ConfigDict) -> tuple:
    return config.model.chat_template, config.data.max_prompt_tokens, config.data.max_response_tokens
