"""Where weights lie, by the memory of a device. No choice here changes a result.

Weights that are split over `fsdp` are gathered for every pass. A training step can afford that, and a token cannot.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from capo_jax.models import axes
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import LONG_ROW, Transformer, declare
from capo_jax.models.weights import weight_shapes
from capo_jax.training import head, meshes

ESTIMATE_SHARE = 0.6  # Of a device. The compiler has needed up to 1.55 times our estimate.

_MOST_ADAPTERS = 64  # More would take longer to compile than they save.
_BASE_SHARE = 1 / 3  # Of a device. The rest is for adapters, activations and the decoder's cache.
_COPY_SHARE = 0.5  # Of what the weights leave, for the decoder's copy of them.
_CACHE_SHARE = 0.3  # Of what both leave.
_CPU_MEMORY = 8 * 2**30  # Not the machine's own, since all hosts must choose alike.
_CPU_CACHE = 5 * 2**28  # For all of a host's devices. More texts at once would be no faster there.


def memory_of(device: Any) -> int | None:
    """The bytes that JAX may use of an accelerator."""
    return (device.memory_stats() or {}).get("bytes_limit")


def fits_whole(weight_bytes: float, memory: float | None) -> bool:
    return weight_bytes <= _BASE_SHARE * (memory or _CPU_MEMORY)


def bytes_on_a_device(tree: Tree) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def frozen_shapes(policy: Policy, mesh: Any) -> Tree:
    return weight_shapes(policy.model, policy.model.dtype, mesh) if policy.rank else {}


def pass_bytes(policy: Policy, mesh: Any, rows: int, length: int, trains: bool) -> float:
    """Activations, attention's scratch space, logits, and the weights that are gathered at one time."""
    model, arch, tensor = policy.model, policy.model.arch, mesh.shape["tensor"]
    width = jnp.dtype(model.dtype).itemsize
    linears = [w for w in jax.tree.leaves(declare(model)[model.STACK]) if w.ndim == 3]
    per_layer = sum(w.shape[1] for w in linears) / tensor + arch.width
    kept = trains * arch.layers * (arch.width if model.remat else per_layer) + 4 * per_layer
    attention = 3 * 4 * arch.heads / tensor * min(length, LONG_ROW) / 4
    logits = 3 * 4 * rows * head.chunk_size(axes.platform(mesh), max(rows, 1), length) * arch.vocab_size
    gathered = 2 * sum(w.shape[1] * w.shape[2] for w in linears) / tensor + arch.vocab_size * arch.width
    return rows * length * (kept * width + attention) + logits + gathered * width


def adapters_that_fit(policy: Policy, mesh: Any, memory: float | None, rows: int, length: int, parts: int) -> int:
    """How many LoRA adapters can train at once, with `rows` rows each, in a step of so many `parts`.

    It is a multiple of the fewest that give each device a row, since fewer would need no less memory for their rows.
    """
    shards = meshes.batch_shards(mesh)
    fixed, one = (pass_bytes(policy, mesh, count, length, trains=True) for count in (0, 1))
    each = 5.0 * bytes_on_a_device(axes.place(policy.declare(), jnp.float32, mesh))  # With Adam's arrays and a copy.
    each += 0 if meshes.is_cpu(mesh) and not parts else (one - fixed) * rows / shards / max(parts, 1)
    free = ESTIMATE_SHARE * (memory or _CPU_MEMORY) - bytes_on_a_device(frozen_shapes(policy, mesh)) - fixed
    fewest = math.ceil(shards / rows)
    return max(int(min(free / each, _MOST_ADAPTERS)) // fewest, 1) * fewest


def with_needed_remat(policy: Policy, mesh: Any, memory: float | None, adapters: int, rows: int, length: int) -> Policy:
    """It costs a third more arithmetic, so it is on only if a pass over `rows` rows a device would not fit without."""
    state = 4 * bytes_on_a_device(axes.place(policy.declare(adapters), jnp.float32, mesh))
    held = state + bytes_on_a_device(frozen_shapes(policy, mesh)) if memory else 0  # A CPU's limit is only nominal.
    if held + pass_bytes(policy, mesh, rows, length, trains=True) <= ESTIMATE_SHARE * (memory or _CPU_MEMORY):
        return policy
    return dataclasses.replace(policy, model=policy.model.clone(remat=True))


def shapes_on(mesh: Mesh, model: Transformer, tree: Tree) -> Tree:
    """The layout of `tree` on another mesh. The model's weights in it go by their axes, and all else is whole."""
    declared = declare(model)

    def is_model(node: Tree) -> bool:
        return isinstance(node, dict) and node.keys() == declared.keys()

    def shape(leaf: Any, weight: Any = None) -> jax.ShapeDtypeStruct:
        names = weight.names if weight else ()
        return axes.placed(leaf.shape, leaf.dtype, (*[None] * (leaf.ndim - len(names)), *names), mesh)

    def of_node(node: Tree) -> Tree:
        return jax.tree.map(shape, node, declared) if is_model(node) else shape(node)

    return jax.tree.map(of_node, tree, is_leaf=is_model)


class DecodingPlace(NamedTuple):
    mesh: Mesh
    cache_bytes: float  # On each device.


def for_decoding(model: Transformer, weights: Tree, mesh: Mesh, memory: float | None) -> DecodingPlace:
    """The same devices with no `fsdp` axis, and the narrowest `tensor` axis that leaves room for a copy of `weights`.

    If there is none, the mesh stays.
    """
    free = (memory or _CPU_MEMORY) - bytes_on_a_device(shapes_on(mesh, model, weights))
    widths = [width for width in range(mesh.shape["tensor"], mesh.size + 1) if mesh.size % width == 0]
    for width in widths if mesh.shape["fsdp"] > 1 else ():
        other = _reshaped(mesh, (mesh.size // width, 1, width))
        if (copy := bytes_on_a_device(shapes_on(other, model, weights))) <= _COPY_SHARE * free:
            mesh, free = other, free - copy
            break
    return DecodingPlace(mesh, _CACHE_SHARE * free if memory else _CPU_CACHE / jax.local_device_count())


def _reshaped(mesh: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(mesh, AbstractMesh):
        return mesh.update(axis_sizes=shape)
    return Mesh(mesh.devices.reshape(shape), mesh.axis_names, axis_types=mesh.axis_types)
