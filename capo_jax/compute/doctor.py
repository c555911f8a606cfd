"""Checks of a new machine or slice, on random weights. It needs no Grain, TFDS, ml_collections or W&B."""

import dataclasses
import functools
import glob
import importlib
import itertools
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from capo_jax import storage
from capo_jax.compute.rates import Rates, load_of
from capo_jax.compute.topologies import peak_flops_of
from capo_jax.data import packing
from capo_jax.data.packing import ResponseGroup, Rows
from capo_jax.errors import CapoError
from capo_jax.models import axes, fused
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.sources import Source
from capo_jax.models.transformer import declare
from capo_jax.models.weights import load_weights
from capo_jax.steps import leases
from capo_jax.storage import Record
from capo_jax.training import attention_check, costs, hosts, meshes, timing
from capo_jax.training.checkpoints import Checkpoints
from capo_jax.training.inference import Runner
from capo_jax.training.loop import Hyperparameters, Trainer
from capo_jax.training.losses import pairwise
from capo_jax.training.objectives import Objective
from capo_jax.training.step import Recipe, State, state_shapes

_FLOAT32_ERROR = 1e-4  # TF32 gives about ten times this.
_BFLOAT16_ERROR = 0.1
_LEAST_SHARE = 0.3  # Of the published peak, for one large matrix product.
_TIMED_SECONDS = 5.0
_ROWS = 4
_ROW_LENGTH = 512  # Of the rows that are timed.

_WRONG = (
    "Do not train here. Install the versions in constraints.txt, unset XLA_FLAGS and LIBTPU_INIT_ARGS, and try each "
    "device alone to find a faulty one."
)


class Finding(NamedTuple):
    ok: bool
    detail: str
    figures: Record


class Doctor:
    """The checks compare the real programs on all devices with the same on one CPU device, a row at a time."""

    def __init__(self, workdir: str | None = None) -> None:
        self.workdir = workdir

    def run(self) -> Iterator[Record]:
        """An error inside a check is that check's failure."""
        checks: dict[str, tuple[Callable[[], Finding], str]] = {
            "devices": (
                self.devices,
                "Install the `cuda` or `tpu` extra, and check the driver and the links between devices.",
            ),
            "step": (self.step, _WRONG),
            "decoding": (self.decoding, _WRONG),
            "bfloat16": (self.bfloat16, "Set model.dtype=float32 on this machine."),
            "attention": (
                self.attention,
                "With model.attention=auto, runs here use XLA. A GPU needs the `cuda` extra.",
            ),
            "workdir": (self.files, "Mend its permissions or choose another. A gs:// path needs the `gcs` extra."),
            "speed": (self.speed, "See that no other job uses the device, and that it is not throttled."),
        }
        for name, (check, advice) in checks.items():
            try:
                found = check()
            except Exception as error:
                found = Finding(False, str(error).partition("\n")[0] or type(error).__name__, {})
            yield {"name": name, "ok": bool(found.ok), "detail": found.detail, **found.figures} | (
                {} if found.ok else {"advice": advice}
            )

    @functools.cached_property
    def mesh(self) -> Mesh:
        """It uses as many of the axes as the devices allow."""
        return meshes.make_mesh(tensor=1 if jax.device_count() % 4 else 2)

    @functools.cached_property
    def on_devices(self) -> "_Trial":
        return _Trial(self.mesh)

    @functools.cached_property
    def on_cpu(self) -> "_Trial":
        return _Trial(meshes.make_mesh(devices=jax.local_devices(backend="cpu")[:1]), microbatches=_ROWS)

    def devices(self) -> Finding:
        count, kinds = meshes.batch_shards(self.mesh), sorted({device.device_kind for device in jax.devices()})
        numbers = meshes.put_batch(1 + np.array(meshes.local_slots(count, self.mesh), np.int32), count, self.mesh)
        total = int(jax.jit(jnp.sum, out_shardings=axes.replicated(self.mesh))(numbers))
        detail = f"{self.mesh.size} x {', '.join(kinds)} in {jax.process_count()} process(es), jax {jax.__version__}"
        if total != count * (count + 1) // 2:
            detail += ". A sum over the devices is wrong"
        if is_unused := meshes.is_cpu(self.mesh) and _has_accelerator():
            detail += ". This machine has an accelerator that JAX does not use"
        figures = {"devices": self.mesh.size, "kinds": kinds, "mesh": dict(self.mesh.shape)}
        return Finding(total == count * (count + 1) // 2 and not is_unused, detail, figures)

    def step(self) -> Finding:
        error = self.on_devices.step_error(self.on_cpu)
        return Finding(
            error < _FLOAT32_ERROR, f"loss and gradient differ from the CPU's by {error:.1e}", {"error": error}
        )

    def decoding(self) -> Finding:
        (scores, texts), (expected, expected_texts) = self.on_devices.answers(), self.on_cpu.answers()
        error, is_same = _error(scores, expected), texts == expected_texts
        detail = (
            f"log-probabilities differ by {error:.1e}, and the texts are {'the same' if is_same else 'NOT the same'}"
        )
        return Finding(error < _FLOAT32_ERROR and is_same, detail, {"error": error})

    def bfloat16(self) -> Finding:
        error = _Trial(self.mesh, "bfloat16").step_error(self.on_cpu)
        return Finding(
            error < _BFLOAT16_ERROR, f"loss and gradient differ from float32 by {error:.1e}", {"error": error}
        )

    def attention(self) -> Finding:
        if axes.platform(self.mesh) not in fused.KERNELS:
            return Finding(True, "this device has no fused kernel, so XLA is used", {})
        found = attention_check.compare(_attention_of(_policy("llama-1b", "bfloat16")), self.mesh.local_devices[0])
        figures = {name: getattr(found, name) for name in ("error", "xla_seconds", "fused_seconds")}
        return Finding(found.agrees, found.detail, {name: x for name, x in figures.items() if np.isfinite(x)})

    def files(self) -> Finding:
        if not self.workdir and jax.process_count() > 1:
            return Finding(False, "Several hosts need a --workdir that they share.", {})
        root = storage.absolute(self.workdir or tempfile.gettempdir())
        folder = root / hosts.on_leader(lambda: f"doctor-{uuid.uuid4().hex}")
        hosts.on_leader(lambda: storage.write_bytes(folder / "probe", b""))
        try:
            hosts.everywhere(lambda: storage.read_bytes(folder / "probe"))
            hosts.on_leader(lambda: _try_lease(folder))
            trial, checkpoints = self.on_devices, Checkpoints(folder)
            try:
                checkpoints.save(1, trial.stepped[0])
                checkpoints.wait()
                is_whole = checkpoints.restore(state_shapes(trial.policy, 1, self.mesh)) is not None
            finally:
                checkpoints.close()
        finally:
            hosts.on_leader(lambda: storage.remove(folder))
        return Finding(
            is_whole,
            f"in {root}, a lease has one holder, and a checkpoint comes back {'whole' if is_whole else 'DAMAGED'}",
            {},
        )

    def speed(self) -> Finding:
        """Of the CAPO step, with the base whole on each device. A CPU's peak is taken to be its best matrix product."""
        is_cpu, mesh = meshes.is_cpu(self.mesh), meshes.make_mesh(fsdp=1)
        name, dtype, rows = ("llama-10m", "float32", 1) if is_cpu else ("llama-1b", "bfloat16", 8)
        policy = _policy(name, dtype)
        policy = dataclasses.replace(policy, fused=attention_check.uses_kernel("auto", _attention_of(policy), mesh))
        base = load_weights(_preset(name), policy.model, policy.model.dtype, mesh)
        trainer = Trainer(Recipe(policy, Objective(pairwise), rows * mesh.size), base, mesh)
        row = _rows(_ROW_LENGTH, 1)[0]
        batch = packing.stack([row] * len(meshes.local_slots(rows * mesh.size, mesh)))
        state = trainer.start([_random(policy.declare(), jnp.float32, mesh)])
        # All hosts must take the same number of steps, so there the clock cannot end them.
        steps, limit = (10**6, _TIMED_SECONDS) if jax.process_count() == 1 else (3 if is_cpu else 20, np.inf)
        start = time.perf_counter()
        seconds, taken = timing.time_steps(trainer, state, itertools.repeat(batch, steps), [steps + 1], limit)
        compiling, work = time.perf_counter() - start - seconds * (1 + 1 / taken), costs.measure([row])

        rate, matmul = costs.flops(policy, work) * rows * taken / seconds, timing.matmul_rate(dtype)
        published = peak_flops_of(jax.local_devices()[0].device_kind)
        peak = published or matmul / (jax.local_device_count() if is_cpu else 1)
        detail = f"a step of {name} reaches {rate / peak:.0%} of " + (
            f"the peak, and a matrix product {matmul / peak:.0%}" if published else "a matrix product's rate"
        )
        figures = {"flops_per_second": rate, "matmul_flops_per_second": matmul, "share_of_peak": rate / peak}
        load = load_of(policy, rows * _ROW_LENGTH, _ROW_LENGTH, rows * work.scored, passes=1, updates=1)
        measured = Rates.fitted(load, seconds / taken, matmul, compiling)
        hosts.on_leader(lambda: measured.store(jax.local_devices()[0].device_kind, dtype))
        return Finding(matmul / peak > _LEAST_SHARE, detail, figures)


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One tiny model, with the same weights and rows on any mesh."""

    mesh: Mesh
    dtype: str = "float32"
    microbatches: int = 1

    @functools.cached_property
    def policy(self) -> Policy:
        return _policy("llama-micro", self.dtype)

    @functools.cached_property
    def base(self) -> Tree:
        return _random(declare(self.policy.model), self.policy.model.dtype, self.mesh)

    @functools.cached_property
    def stepped(self) -> tuple[State, dict]:
        recipe = Recipe(self.policy, Objective(pairwise), _ROWS, self.microbatches, clip_norm=np.inf)
        size, trainer = recipe.batch_rows(1, self.mesh), Trainer(recipe, self.base, self.mesh)
        rows = _rows(128, _ROWS)
        batch = packing.stack(rows[i] if i < _ROWS else rows[0].blank() for i in meshes.local_slots(size, self.mesh))
        state = trainer.start([_random(self.policy.declare(), jnp.float32, self.mesh)])
        [(state, metrics)] = trainer.steps(state, [batch], [Hyperparameters(1, 1e-3)])
        return state, metrics

    def step_error(self, other: "_Trial") -> float:
        """Adam's first moment after one step is a fixed share of the gradient."""

        def values(trial: _Trial) -> tuple:
            state, metrics = trial.stepped
            moment = [state.optimizer.arrays[str(1 + place)] for place in range(len(jax.tree.leaves(state.weights)))]
            return metrics["loss"], meshes.resharded(moment, axes.replicated(trial.mesh))

        return _error(values(self), values(other))

    def answers(self) -> tuple[np.ndarray, list]:
        adapter, groups = _random(self.policy.declare(), jnp.float32, self.mesh), _groups(4)
        runner = Runner(self.policy, self.base, adapter, self.mesh, 128, prompts_per_device=1)
        texts = runner.generate([group.prompt for group in groups], range(len(groups)), [0.0], 12, eos=-1)
        return np.array(runner.score(groups)), texts


def _preset(name: str) -> Source:
    return Source(name, importlib.import_module("capo_jax.configs.presets").PRESETS[name])


def _policy(name: str, dtype: str) -> Policy:
    return Policy(_preset(name).build(dtype=jnp.dtype(dtype)), rank=16, alpha=32.0)


def _attention_of(policy: Policy) -> attention_check.Shape:
    return attention_check.Shape.of(policy.model, _ROW_LENGTH)


def _random(declared: Tree, dtype: Any, mesh: Mesh) -> Tree:
    """Drawn on the host, so that no device has a say in them. The gains of norms lie about 1."""
    rng = np.random.default_rng(0)

    def draw(path: tuple, shape: jax.ShapeDtypeStruct) -> jax.Array:
        is_gain = "norm" in jax.tree_util.keystr(path)
        values = (is_gain + rng.normal(0, 0.5 * shape.shape[-1] ** -0.5, shape.shape)).astype(shape.dtype)
        return jax.make_array_from_callback(shape.shape, shape.sharding, values.__getitem__)

    return jax.tree.map_with_path(draw, axes.place(declared, dtype, mesh))


def _groups(count: int) -> list[ResponseGroup]:
    """Each takes 64 slots: a prompt, a target and two contrasts."""
    ids = np.random.default_rng(0).integers(1, 500, (count, 4, 16)).tolist()
    return [ResponseGroup(tuple(p), tuple(map(tuple, rest)), ((1, 2),), (-100.0,) * 3) for p, *rest in ids]


def _rows(length: int, count: int) -> list[Rows]:
    groups, each = _groups(count * length // 64), length // 64
    return [packing.lay_out(groups[start : start + each], length, 2) for start in range(0, len(groups), each)]


def _error(actual: Tree, expected: Tree) -> float:
    """The worst relative error of an array. NaN stays NaN, which is below no limit."""
    pairs = zip(*(map(np.float64, jax.device_get(jax.tree.leaves(tree))) for tree in (actual, expected)), strict=True)
    return float(np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs]))


def _try_lease(folder: epath.Path) -> None:
    if not (lease := leases.Lease.take(folder)):
        raise CapoError(f"A lease cannot be taken in {folder.parent}.")
    try:
        leases.Lease(folder, lease.number).release()  # As a worker would that started at the same moment.
    except FileExistsError:
        return
    finally:
        lease.release()
    raise CapoError(f"{folder.parent} lets two workers create the same file, so they could spoil each other's steps.")


def _has_accelerator() -> bool:
    """One that the user has not hidden on purpose."""
    return not os.environ.get("JAX_PLATFORMS") and bool(glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/accel[0-9]*"))
