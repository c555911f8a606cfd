"""Weights onto devices: streamed from safetensors into their shards, or drawn at random."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from capo_jax.errors import CapoError
from capo_jax.models import axes, tensors
from capo_jax.models.axes import Tree
from capo_jax.models.sources import Source
from capo_jax.models.transformer import Transformer, declare, initialize

_ALIGNMENT = 64  # A CPU device adopts a buffer so aligned, and copies any other.


def weight_shapes(model: Transformer, dtype: Any, mesh: jax.sharding.Mesh) -> Tree:
    """Matrices have `dtype`. Biases and the gains of norms stay float32: they are few, and rounding them shifts NLL."""

    def of_weight(path: tuple, w: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_vector = w.ndim - (path[0] == model.STACK) == 1
        return w.update(dtype=np.dtype(np.float32)) if is_vector else w

    return traverse_util.path_aware_map(of_weight, axes.place(declare(model), dtype, mesh))


def load_weights(source: Source, model: Transformer, dtype: Any, mesh: jax.sharding.Mesh, seed: int = 0) -> Tree:
    """`seed` matters only to a preset."""
    if source.preset is None:
        return _read(source, model, weight_shapes(model, dtype, mesh))
    return _drawer(model, dtype, mesh)(seed)


@functools.cache
def _drawer(model: Transformer, dtype: Any, mesh: jax.sharding.Mesh) -> Callable:
    targets = weight_shapes(model, dtype, mesh)

    @functools.partial(jax.jit, out_shardings=axes.shardings(targets))
    def draw(seed: int) -> Tree:
        drawn = nn.unbox(initialize(model, jax.random.key(seed)))
        return jax.tree.map(lambda w, target: w.astype(target.dtype), drawn, targets)

    return draw


def tensor_names(model: Transformer, path: tuple[str, ...]) -> list[str]:
    """The tensors that make up the weight at `path`: one a layer for a stacked weight. No prefix."""
    if path[0] != model.STACK:
        return [".".join(path)]
    return [".".join([model.STACK, str(layer), *path[1:]]) for layer in range(model.arch.layers)]


def named_tensors(model: Transformer, params: Tree) -> Iterator[tuple[str, np.ndarray]]:
    """Weights as Hugging Face names them, brought to the host one at a time."""
    for path, weight in traverse_util.flatten_dict(params).items():
        prefix = "" if path[0] == model.HEAD else model.PREFIX
        parts = np.asarray(weight) if path[0] == model.STACK else [np.asarray(weight)]
        yield from zip((prefix + name for name in tensor_names(model, path)), parts, strict=True)


def _read(source: Source, model: Transformer, targets: Tree) -> Tree:
    stored = source.tensors(type(model))
    flat_targets = traverse_util.flatten_dict(targets)
    shapes = {
        name: target.shape[1:] if path[0] == model.STACK else target.shape
        for path, target in flat_targets.items()
        for name in tensor_names(model, path)
    }
    if model.arch.tied_head:
        stored.pop(tensors.ends(type(model))[1], None)
    for problem, names in ("lack", shapes.keys() - stored), ("have spare", stored.keys() - shapes):
        if names:
            raise CapoError(f"The weights of {source.name} {problem} tensors: {_some(names)}.")
    for name, shape in shapes.items():
        if (found := tensors.shape_of(stored[name])) != shape:
            raise CapoError(f"{source.name}: {name} has shape {found}, but config.json implies {shape}.")

    def shard(path: tuple[str, ...], index: tuple[slice, ...]) -> np.ndarray:
        target, stacked = flat_targets[path], path[0] == model.STACK
        block = _aligned_empty(target.sharding.shard_shape(target.shape), target.dtype)
        for part, name in zip(block if stacked else [block], tensor_names(model, path), strict=True):
            values = stored[name][index[1:] if stacked else index]
            if path[0] == model.HEAD and target.dtype not in (values.dtype, np.float32):  # See `Transformer.head`.
                values = values - stored[name][:, index[1]].mean(axis=0, dtype=np.float32)
            part[...] = values
        return block

    weights = {
        path: jax.make_array_from_callback(target.shape, target.sharding, functools.partial(shard, path))
        for path, target in flat_targets.items()
    }
    return traverse_util.unflatten_dict(weights)


def _aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")
