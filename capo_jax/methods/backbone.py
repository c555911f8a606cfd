"""A model on a mesh, as a config describes it. Nothing is loaded until it is needed."""

import dataclasses
import functools
import importlib
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from capo_jax.console import log
from capo_jax.data import chat
from capo_jax.data.encoding import Codec
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError, unknown
from capo_jax.models import axes, transformer
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.sources import ENCODERS, Source
from capo_jax.models.tokenizer import train_tokenizer
from capo_jax.models.weights import load_weights
from capo_jax.training import hosts, meshes, placement
from capo_jax.training.inference import Runner
from capo_jax.training.loop import Trainer
from capo_jax.training.step import Loss, Recipe
from capo_jax.workdir.folder import has_fingerprint

_SIZE = re.compile(r"-(\d+(\.\d+)?[mb]|nano|micro|tiny|small|hf)(?=-|$)", re.I)
_loaded: dict[tuple, Tree] = {}


def presets() -> Any:
    """The module `configs/presets.py`."""
    return importlib.import_module("capo_jax.configs.presets")


def find_source(name: str, revision: str = "", workdir: epath.Path | None = None) -> Source:
    sizes = presets().PRESETS
    if name in sizes:
        return Source(name, sizes[name], revision)
    if os.path.isdir(os.path.expanduser(name)):
        name = os.path.abspath(os.path.expanduser(name))
    elif "/" not in name:
        hint = unknown("preset", name, sizes)
        raise CapoError(f"The model {name!r} is not a folder, or a hub name such as owner/model. {hint}")
    return Source(name, revision=revision, is_known=lambda known: bool(workdir and has_fingerprint(workdir, known)))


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


@dataclasses.dataclass(frozen=True)
class Backbone:
    """`devices` are all of JAX's, unless given. An encoder is always whole and in float32."""

    config: ConfigDict
    source: Source
    devices: tuple[Any, ...] | None = None
    is_encoder: bool = False

    @functools.cached_property
    def mesh(self) -> Mesh:
        sizes = self.mesh_sizes(len(self.devices or jax.devices()), self.memory)
        return meshes.make_mesh(**sizes, devices=self.devices)

    def mesh_sizes(self, devices: int, memory: float | None) -> dict[str, Any]:
        """Those of the config. If it leaves them open, a frozen base stays whole on each device where it fits."""
        sizes = dict(self.config.mesh)
        if devices == 1 or sizes["data"] or sizes["fsdp"] or self.is_encoder or not self.config.lora.rank:
            return sizes
        weight_bytes = self.parameters["total"] * jnp.dtype(self.dtype).itemsize / sizes["tensor"]
        return sizes | {"fsdp": 1} if placement.fits_whole(weight_bytes, memory) else sizes

    @functools.cached_property
    def memory(self) -> int | None:
        return placement.memory_of((self.devices or jax.local_devices())[0])

    @functools.cached_property
    def dtype(self) -> str:
        if self.is_encoder or self.config.model.dtype != "auto":
            return "float32" if self.is_encoder else self.config.model.dtype
        return "float32" if (self.devices or jax.devices())[0].platform == "cpu" else "bfloat16"

    @functools.cached_property
    def policy(self) -> Policy:
        if self.is_encoder:
            return Policy(self.source.build(ENCODERS, remat=self.config.model.remat))
        model = self.source.build(dtype=jnp.dtype(self.dtype), remat=self.config.model.remat)
        lora = self.config.lora
        return Policy(model, lora.rank, lora.alpha, tuple(lora.targets) if lora.rank else ())

    @functools.cached_property
    def parameters(self) -> dict[str, int]:
        return {
            "total": transformer.count_parameters(transformer.declare(self.policy.model)),
            "non_embedding": transformer.count_non_embedding(self.policy.model),
            "trainable": transformer.count_parameters(self.policy.declare()),
        }

    def load(self, dtype: Any) -> Tree:
        log.info("Loading %s", self.source.title)
        if not self.is_encoder:
            unload()
        return load_weights(self.source, self.policy.model, jnp.dtype(dtype), self.mesh, self.config.seed)

    @functools.cached_property
    def frozen(self) -> Tree:
        """The weights under the adapters. Full tuning has none."""
        return self.pretrained if self.policy.rank else {}

    @property
    def pretrained(self) -> Tree:
        """The last model to be loaded stays, for the cells that share it. One that is tuned whole needs the room."""
        weights = self.source.fingerprint if self.source.preset is None else self.config.seed
        key = type(self.policy.model), self.policy.model.arch, self.dtype, self.mesh, weights
        if key not in _loaded:
            _loaded[key] = self.load(self.dtype)
        return _loaded[key] if self.policy.rank else _loaded.pop(key)

    @functools.cached_property
    def adapter_shapes(self) -> Tree:
        return axes.place(self.policy.declare(), jnp.float32, self.mesh)

    def initial_adapter(self, seed: int) -> Tree:
        if self.policy.rank:
            return _lora_drawer(self.policy, self.mesh)(seed)
        return axes.as_adapter({"params": self.load(jnp.float32)}, self.policy.declare(), self.mesh)

    @property
    def adapters_at_once(self) -> int:
        """Whole models take their turns."""
        return self.config.batch.adapters if self.config.lora.rank else 1

    def recipe(self, objective: Loss, adapters: int) -> Recipe:
        """By default an accelerator takes the whole batch at once. One row fills a CPU, and more only take memory."""
        batch, optimizer, parts = self.config.batch, self.config.optimizer, self.config.batch.microbatches
        if not parts and meshes.is_cpu(self.mesh):
            parts = math.ceil(adapters * batch.rows / meshes.batch_shards(self.mesh))
        return Recipe(self.policy, objective, batch.rows, parts or 1, optimizer.clip_norm, optimizer.weight_decay)

    def trainer(self, recipe: Recipe, base: Tree, learning_rate: float) -> Trainer:
        train, optimizer = self.config.train, self.config.optimizer
        periods = train.checkpoint_every, train.eval_every
        return Trainer(recipe, base, self.mesh, learning_rate, optimizer.warmup, *periods, schedule=optimizer.schedule)

    def runner(self, adapter: Tree, interruptible: bool = True) -> Runner:
        """`adapter` is {} for the untrained model."""
        return Runner(
            self.policy,
            self.frozen if adapter else self.pretrained,
            adapter,
            self.mesh,
            self.config.batch.row_length,
            self.config.eval.rows_per_device,
            self.config.eval.prompts_per_device,
            hosts.stop_if_asked if interruptible else lambda: None,
            adapters_at_once=self.adapters_at_once,
            memory=self.memory,
        )

    def make_tokenizer(self, texts: Iterable[str]) -> Any:
        """The model's own. A preset has none, so one is trained on `texts`."""
        vocab_size = self.policy.model.arch.vocab_size  # Reads config.json first, whose errors say more.
        if self.source.preset is not None:
            return train_tokenizer(texts, vocab_size)
        return self.source.load_tokenizer()

    def mends(self, codec: Codec) -> list[str]:
        """Where the model's files are not taken at their word."""
        model = self.policy.model
        is_untied = model.arch != model.read_config(self.source.config)
        return [*codec.mends, *["a head of its own"] * is_untied]

    def codec(self, tokenizer: Any, task: Task) -> Codec:
        if tokenizer.eos_token_id is None:
            raise CapoError(f"The tokenizer of {self.source.name} has no EOS token, so a response cannot end.")
        data = self.config.data
        is_chat = chat.uses_template(self.config.model.chat_template, tokenizer, self.source.config)
        return Codec(tokenizer, task, is_chat, data.max_prompt_tokens, data.max_response_tokens)
