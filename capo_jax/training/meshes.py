"""The (data, fsdp, tensor) mesh, and batches on it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from capo_jax.errors import CapoError
from capo_jax.models import axes
from capo_jax.models.axes import Tree


def mesh_shape(devices: int, slices: int = 1, data: int = 0, fsdp: int = 0, tensor: int = 1) -> tuple[int, int, int]:
    """Fills in the axes given as 0. By default weights are split within a slice, and copied across slices."""
    asked = f"mesh.data={data}, mesh.fsdp={fsdp}, mesh.tensor={tensor}"
    if not data:
        data = devices // (fsdp * tensor) if fsdp else slices
    if not fsdp:
        fsdp = devices // (data * tensor)
    if data * fsdp * tensor != devices or data % slices:
        sizes = [size for size in range(1, devices + 1) if devices % size == 0]
        options = [
            (d, devices // (d * t), t) for t in sizes for d in sizes if devices % (d * t) == 0 and d % slices == 0
        ]
        within = f" in {slices} slices" if slices > 1 else ""
        raise CapoError(
            f"{asked} does not suit {devices} device(s){within}. "
            f"Meshes (data, fsdp, tensor) that do: {', '.join(map(str, options[:12]))}."
        )
    return data, fsdp, tensor


def make_mesh(data: int = 0, fsdp: int = 0, tensor: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    # Only TPU slices have a slower network between them that the layout must respect.
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    data, fsdp, tensor = mesh_shape(len(devices), slices, data, fsdp, tensor)
    layout: dict[str, Any] = {"devices": devices, "allow_split_physical_axes": True}
    if slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh((data // slices, fsdp, tensor), (slices, 1, 1), **layout)
    else:
        grid = mesh_utils.create_device_mesh((data, fsdp, tensor), **layout)
    return Mesh(grid, axes.MESH_AXES, axis_types=(AxisType.Auto,) * 3)


def is_cpu(mesh: Mesh) -> bool:
    return axes.platform(mesh) == "cpu"


def batch_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in axes.RULES["batch"])


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, axes.partition((batch_shards(mesh),), ("batch",), mesh))


def local_slots(size: int, mesh: Mesh) -> list[int]:
    """The rows of a global batch that this process's devices hold."""
    indices = batch_sharding(mesh).addressable_devices_indices_map((size,)).values()
    return sorted({slot for index in indices if index for slot in range(size)[index[0]]})


def put_batch(local: Tree, size: int, mesh: Mesh) -> Tree:
    """A global batch of `size` rows, from the rows of `local_slots`."""
    sharding = batch_sharding(mesh)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x, (size, *x.shape[1:])), local)


def microbatches(batch: Tree, parts: int) -> Tree:
    """The batch under a leading axis of `parts`. Each part takes rows from every device."""

    def split(x: jax.Array) -> jax.Array:
        x = x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1)
        return axes.constrain(x, None, "batch", *[None] * (x.ndim - 2))

    return jax.tree.map(split, batch)


def resharded(tree: Tree, shardings: Tree) -> Tree:
    """By one program. `jax.device_put` starts one for each leaf, and between CPU processes a long queue deadlocks."""
    return jax.jit(_unchanged, out_shardings=shardings)(tree)


def _unchanged(tree: Tree) -> Tree:
    return tree


def put_replicated(tree: Tree, mesh: Mesh) -> Tree:
    """Arrays that every process has alike."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(axes.replicated(mesh), np.asarray(x)), tree)
