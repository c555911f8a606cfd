"""Orbax checkpoints of one adapter. They restore onto any mesh and any number of hosts.

The adapters of a large group are safetensors files, since each trains in less time than Orbax takes to save it.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath, epy

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import Damaged, RunError
from capo_jax.models.axes import Tree
from capo_jax.training import hosts, meshes, watchdog
from capo_jax.training.step import State

with epy.lazy_imports():
    import orbax.checkpoint as ocp

_KEPT = 2  # The newest, and one to fall back on.
_LIGHT_FILE = "adapter.safetensors"


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Orbax raises the first error of a save or a read, which we report in one line.

    The work that it abandons goes on to log tracebacks: of TensorStore's other errors, or of the shutdown that follows.
    """
    _, error, caught = record.exc_info or (None, None, None)
    module = caught.tb_frame.f_globals.get("__name__", "") if caught else ""
    return not (module.startswith("orbax.") or "tensorstore_spec" in str(error))


logging.getLogger("absl").addFilter(_is_worth_showing)
logging.getLogger("asyncio").addFilter(_is_worth_showing)


class Held:
    """A state that waits in the hosts' memory, since a better one may replace it before the next save."""

    def __init__(self, step: int, state: State) -> None:
        self.step, self._arrays = step, jax.tree.map(_copy_to_host, state)

    def on_devices(self) -> State:
        return jax.tree.map(lambda put_back: put_back(), self._arrays)


def _copy_to_host(array: jax.Array) -> Callable[[], jax.Array]:
    distinct = {str(shard.index): shard.data for shard in array.addressable_shards}
    shards = {index: np.array(data) for index, data in distinct.items()}
    return functools.partial(jax.make_array_from_callback, array.shape, array.sharding, lambda at: shards[str(at)])


class Checkpoints:
    """Saves in the background into `folder`, and can resume from the folders of earlier workers too.

    With `is_light` it saves at once, as plain files, and the last step with no optimizer.
    """

    def __init__(self, folder: epath.Path, earlier: Sequence[epath.Path] = (), is_light: bool = False) -> None:
        self.folder, self._folders = folder, [*earlier, folder]
        self._is_light = is_light and jax.process_count() == 1
        self.best: int | None = None  # A step whose checkpoint outlasts the newer ones.
        self.held: Held | None = None  # The best state, until it is written.

    @functools.cached_property
    def _checkpointer(self) -> "ocp.AsyncCheckpointer":
        # Adapters save at the same time, so their hosts need barriers of different names.
        barriers = ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=storage.digest(str(self.folder)))
        return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), multiprocessing_options=barriers)

    def save(self, step: int, state: State, is_last: bool = False) -> None:
        self.wait()
        if self._is_light:
            for name in ("weights",) if is_last else ("optimizer", "weights"):  # The weights make it count.
                _write_light(self.folder / f"step-{step}" / name, _parts(state)[name])
            return
        items = {name: ocp.args.StandardSave(tree) for name, tree in _parts(state).items()}
        checksums = {name: int(_checksum(tree)) for name, tree in _parts(state).items()}
        about = ocp.args.JsonSave({"format_version": storage.FORMAT_VERSION, "checksums": checksums})
        with self._reporting_failure():
            self._checkpointer.save(self.folder / f"step-{step}", args=ocp.args.Composite(about=about, **items))

    def save_final(self, last: int, state: State) -> None:
        """Weights that take the place of those of the `last` step. A resume finds them, with no step left to take."""
        count = meshes.put_replicated(np.array([last], np.int32), state.optimizer.count.sharding.mesh)
        with contextlib.closing(self):
            self.save(last + 1, state._replace(optimizer=state.optimizer._replace(count=count)))
            self.wait()

    def wait(self) -> None:
        """Finishes the save under way, and only then deletes the checkpoints that it replaces."""
        with self._reporting_failure():
            self._checkpointer.wait_until_finished()
        hosts.on_leader(lambda: self._prune(_KEPT + (self.best is not None)))

    def keep_newest(self) -> epath.Path:
        """For when training is over: deletes all but the best checkpoint, or else the newest, and returns that."""
        hosts.on_leader(lambda: _remove_unfinished(self._folders))
        kept = epath.Path(hosts.on_leader(lambda: self._prune(1))[0])
        if self.best is not None and kept.name != f"step-{self.best}":
            raise RunError(
                f"The best checkpoint, step-{self.best}, is gone. Delete {self.folder.parent} and run again."
            )
        return kept

    def close(self) -> None:
        """Deletes what a failed save has left, which Orbax's threads may write to until now."""
        try:
            with self._reporting_failure():
                self._checkpointer.close()
        finally:
            if hosts.is_leader():
                _remove_unfinished([self.folder])

    def restore(self, shapes: State, last: int | None = None) -> State | None:
        """The newest state that is whole, if any. Of the `last` step, only the weights and the count matter."""
        mesh = shapes.optimizer.count.sharding.mesh
        for path in map(epath.Path, hosts.on_leader(lambda: list(map(str, self._saved())))):
            try:
                if _step(path) == last:
                    unused = jax.tree.map(lambda x: jnp.zeros_like(x, device=x.sharding), shapes.optimizer)
                    count = meshes.put_replicated(np.array([last], np.int32), mesh)
                    return State(read(path, {"weights": shapes.weights})["weights"], unused._replace(count=count))
                parts = read(path, _parts(shapes))
            except Damaged:
                log.warning("The checkpoint %s is damaged. Falling back to the one before it, or to the start.", path)
                hosts.on_leader(functools.partial(_set_aside, path))
                continue
            return State(parts["weights"], type(shapes.optimizer)(**parts["optimizer"]))
        return None

    def _prune(self, keep: int) -> list[str]:
        saved = sorted(self._saved(), key=lambda path: path.name != f"step-{self.best}")
        for path in saved[keep:]:
            path.rmtree(missing_ok=True)
        return [str(path) for path in saved[:keep]]

    def _saved(self) -> list[epath.Path]:
        """Finished checkpoints, newest first. Orbax gives a half-written one another name, or no commit file."""
        paths = [path for folder in self._folders if folder.exists() for path in folder.glob("step-*")]
        named = [path for path in paths if path.name.removeprefix("step-").isdecimal()]
        whole = [path for path in named if _is_light(path) or _is_finalized(path)]
        return sorted(whole, key=_step)[::-1]

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_full = storage.is_full_disk(error)
            cause, advice = ("the disk is full", f" {storage.FULL_DISK}") if is_full else (_first_line(error), "")
            message = f"Cannot save a checkpoint in {self.folder}: {cause}. Earlier ones are intact.{advice}"
            raise RunError(message) from error


def read(path: epath.Path, shapes: dict[str, Tree]) -> dict[str, Tree]:
    """The named parts ("weights", "optimizer") of a checkpoint, laid out as `shapes` says."""
    if _is_light(path):
        return {name: _read_light(path, name, own) for name, own in shapes.items()}
    items = {name: ocp.args.StandardRestore(tree) for name, tree in shapes.items()}
    try:
        with watchdog.unlimited(), ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            restored = checkpointer.restore(path, args=ocp.args.Composite(about=ocp.args.JsonRestore(), **items))
    except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
        if isinstance(error, MemoryError | PermissionError | jax.errors.JaxRuntimeError):
            raise
        cause = f"is damaged: {_first_line(error)}" if path.exists() else "is missing"
        raise storage.damaged(path, f"The checkpoint {path} {cause}.") from error
    storage.check_version(restored["about"].get("format_version"), path)
    for name in shapes:
        if int(_checksum(restored[name])) != restored["about"]["checksums"][name]:
            raise storage.damaged(path, f"The checkpoint {path} is damaged: its {name} fail their checksum.")
    return {name: restored[name] for name in shapes}


def _is_finalized(path: epath.Path) -> bool:
    return not (path / "optimizer" / _LIGHT_FILE).exists() and ocp.utils.is_checkpoint_finalized(path)


def _is_light(path: epath.Path) -> bool:
    return (path / "weights" / _LIGHT_FILE).exists()


def _write_light(folder: epath.Path, tree: Tree) -> None:
    arrays = {jax.tree_util.keystr(key): _as_stored(w) for key, w in jax.tree.leaves_with_path(tree)}
    about = {"format_version": np.array(storage.FORMAT_VERSION), "checksum": np.array(_checksum(tree))}
    storage.write_bytes(folder / _LIGHT_FILE, safetensors.numpy.save(arrays | about))


def _as_stored(array: jax.Array) -> np.ndarray:
    """The NumPy reader of safetensors has no bfloat16."""
    return np.ascontiguousarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)


def _read_light(path: epath.Path, name: str, shapes: Tree) -> Tree:
    def array(key: tuple, shape: jax.ShapeDtypeStruct) -> jax.Array:
        whole = stored[jax.tree_util.keystr(key)].reshape(shape.shape).astype(shape.dtype)
        return jax.make_array_from_callback(shape.shape, shape.sharding, whole.__getitem__)

    try:
        with storage.reading_stored(path):
            stored = safetensors.numpy.load(storage.read_bytes(path / name / _LIGHT_FILE))
        storage.check_version(stored["format_version"].item(), path)
        tree = jax.tree.map_with_path(array, shapes)
        if int(_checksum(tree)) != stored["checksum"]:
            raise ValueError(f"its {name} fail their checksum")
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise storage.damaged(path, f"The checkpoint {path} is damaged: {_first_line(error)}.") from error
    return tree


def _step(path: epath.Path) -> int:
    return int(path.name.removeprefix("step-"))


def _remove_unfinished(folders: Sequence[epath.Path]) -> None:
    for path in [path for folder in folders if folder.exists() for path in folder.glob("*.orbax-checkpoint-tmp*")]:
        with contextlib.suppress(OSError):
            path.rmtree()


def _set_aside(path: epath.Path) -> None:
    path.rename(path.with_name(f"damaged-{path.name}"))


def _parts(state: State) -> dict[str, Tree]:
    return {"weights": state.weights, "optimizer": state.optimizer._asdict()}


@jax.jit
def _checksum(tree: Tree) -> jax.Array:
    """A wrapping sum of the bits, which is exact in any order, and so on any mesh."""
    words = (leaf if leaf.dtype.itemsize == 4 else leaf.astype(jnp.float32) for leaf in jax.tree.leaves(tree))
    sums = [jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in words]
    return jnp.stack(sums).sum()


def _first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:200]
