"""The training loop: feeds the step, watches it, and saves. It knows nothing of stages or configs."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from capo_jax.console import progress_bar
from capo_jax.data import pipeline
from capo_jax.data.packing import AnyRows
from capo_jax.errors import Preempted, RunError
from capo_jax.models import adapters, axes
from capo_jax.models.axes import Tree
from capo_jax.training import hosts, meshes
from capo_jax.training.checkpoints import Checkpoints
from capo_jax.training.step import (
    SCHEDULES,
    Metrics,
    Recipe,
    Schedule,
    State,
    Trainable,
    fresh_state,
    make_step,
    state_shapes,
)
from capo_jax.training.tracking import Curve


@dataclasses.dataclass(frozen=True)
class AdapterRun:
    """One adapter's part in a run.

    Attributes:
        initial: Makes its starting weights. Not called on a resume.
        dev_nll: Of given weights.
        keeps_best: Saves whenever that is the lowest yet, and ends with that checkpoint.
    """

    name: str
    stream: pipeline.RowStream
    initial: Callable[[], Tree]
    dev_nll: Callable[[Tree], float | None]
    checkpoints: Checkpoints
    curve: Curve
    keeps_best: bool = False

    @property
    def best_step(self) -> int | None:
        measured = {point["step"]: point["dev_nll"] for point in self.curve.points if "dev_nll" in point}
        return min(measured, key=measured.__getitem__) if self.keeps_best and measured else None


@dataclasses.dataclass(frozen=True)
class Trainer:
    """
    Attributes:
        warmup: The share of an adapter's steps over which the learning rate rises.
        schedule: How it falls after that, by its name in `SCHEDULES`.
        before_save: Called before anything is written. It may raise, to stop the run.
    """

    recipe: Recipe
    base: Tree
    mesh: Mesh
    learning_rate: float
    warmup: float = 0.0
    checkpoint_every: int = 50
    eval_every: int = 50
    before_save: Callable[[], None] = lambda: None
    schedule: str = "linear"

    def train(self, runs: Sequence[AdapterRun], title: str) -> None:
        """Takes each run from its own newest checkpoint to its last step, which is saved."""
        with contextlib.ExitStack() as stack:
            for run in runs:
                stack.callback(run.checkpoints.close)
            state = self.start([self._resume(run) for run in runs])
            starts = np.asarray(state.optimizer.count).tolist()
            for run, start in zip(runs, starts, strict=True):
                run.curve.resume(start)
                run.checkpoints.best = run.best_step
            for index, run in enumerate(runs):
                if not run.stream.steps:
                    self._save(run, 0, self._own(state, index))
            streams = [run.stream for run in runs]
            total = max(stream.steps for stream in streams)
            remaining = max(stream.steps - start for stream, start in zip(streams, starts, strict=True))
            advance = stack.enter_context(progress_bar(title, total, total - remaining))
            recorder = _Recorder(runs, starts, title, advance)

            stop = False
            stepping = self.steps(state, self.batches(streams, starts), [stream.steps for stream in streams])
            for taken, (state, metrics) in enumerate(stepping, start=1):
                recorder.add(metrics)
                stop = hosts.should_stop()
                for index, run in enumerate(runs):
                    self._attend_to(run, index, starts[index] + taken, state, recorder, stop)
                if stop:
                    break
            for run in runs:
                run.checkpoints.wait()
        if stop:
            raise Preempted(f"Stopped on SIGTERM, with {title} saved. Run the same command to continue.")

    def batches(self, streams: Sequence[pipeline.RowStream], starts: Sequence[int]) -> Iterable[AnyRows]:
        """This process's part of each global batch."""
        size = self.recipe.batch_rows(len(streams), self.mesh)
        return pipeline.batches(streams, starts, meshes.local_slots(size, self.mesh))

    def steps(self, state: State, batches: Iterable[AnyRows], totals: Sequence[int]) -> Iterator[tuple[State, Metrics]]:
        """Dispatches one step after another, and waits for none. Each state is donated to the next step.

        `totals` are the lengths of the adapters' schedules.
        """
        train_step, objective = make_step(self.recipe, len(totals), self.mesh), self.recipe.objective
        steps_A, peak_A = np.array(totals, np.int32), np.full(len(totals), self.learning_rate, np.float32)
        decay_A = np.full_like(steps_A, list(SCHEDULES).index(self.schedule))
        schedule = Schedule(peak_A, (self.warmup * steps_A).astype(np.int32), steps_A, decay_A)
        inputs = meshes.put_replicated((schedule, jax.tree.map(np.float32, objective.split()[1])), self.mesh)
        size = self.recipe.batch_rows(len(totals), self.mesh)
        for rows in batches:
            with jax.set_mesh(self.mesh):
                state, metrics = train_step(self.base, state, meshes.put_batch(rows, size, self.mesh), *inputs)
            yield state, {name: values for name, values in metrics.items() if objective.reports(name)}

    def start(self, parts: list[State | Tree]) -> State:
        """From each adapter's saved state, or its first weights. An only part is donated: it may be a whole model."""
        return _reshape(_join, self.recipe.policy, len(parts), self.mesh, donate=len(parts) == 1)(parts)

    def _resume(self, run: AdapterRun) -> State | Tree:
        return run.checkpoints.restore(state_shapes(self.recipe.policy, 1, self.mesh)) or run.initial()

    def _attend_to(
        self, run: AdapterRun, index: int, step: int, state: State, recorder: "_Recorder", stop: bool
    ) -> None:
        """Evaluates and saves one run, if either is due after `step`."""
        is_last = step == run.stream.steps
        evaluate = is_last or step % self.eval_every == 0
        save = is_last or stop or step % self.checkpoint_every == 0
        if step > run.stream.steps or not (evaluate or save):
            return
        recorder.drain()  # So that a state made by a non-finite step is never saved.
        own = self._own(state, index)
        if evaluate and (nll := run.dev_nll(own.weights)) is not None:
            if not math.isfinite(nll):
                raise _diverged(recorder.title, run, step, "dev NLL")
            run.curve.add({"step": step, "dev_nll": nll})
        if save or step == run.best_step:
            self._save(run, step, own)
        recorder.restart_clock()

    def _own(self, state: State, index: int) -> State:
        alone = len(state.optimizer.count) == 1  # A whole model's state is too large to copy.
        return state if alone else _reshape(_select, self.recipe.policy, 1, self.mesh)(state, index)

    def _save(self, run: AdapterRun, step: int, state: State) -> None:
        self.before_save()
        run.curve.save()
        run.checkpoints.save(step, state, is_last=step == run.stream.steps)
        run.checkpoints.best = run.best_step


class _Recorder:
    """Reads each step's metrics one step late, so that the device never waits for the host."""

    def __init__(
        self, runs: Sequence[AdapterRun], starts: Sequence[int], title: str, advance: Callable[[], None]
    ) -> None:
        self.title, self._runs, self._advance = title, runs, advance
        self._steps = list(starts)
        self._pending: Metrics | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def add(self, metrics: Metrics) -> None:
        self.drain()
        self._pending = metrics

    def drain(self) -> None:
        if self._pending is None:
            return
        metrics, self._pending = jax.device_get(self._pending), None
        speed = float(metrics["tokens"].sum() / (time.perf_counter() - self._clock))
        self.restart_clock()
        self._steps = [step + 1 for step in self._steps]
        for index, (run, step) in enumerate(zip(self._runs, self._steps, strict=True)):
            if step <= run.stream.steps:
                point = {name: values[index].item() for name, values in metrics.items()}
                if not math.isfinite(point["loss"] + point["grad_norm"]):
                    raise _diverged(self.title, run, step, "loss or its gradient")
                run.curve.add({"step": step, **point, "tokens_per_second": speed})
        self._advance()


def _diverged(title: str, run: AdapterRun, step: int, what: str) -> RunError:
    return RunError(
        f"{title}: the {what} is not finite for {run.name} at step {step}. "
        "The last good checkpoint is kept. Try a lower learning rate."
    )


def _join(parts: list[State | Tree]) -> State:
    return adapters.stack([part if isinstance(part, State) else fresh_state(part) for part in parts])


def _select(state: State, index: jax.Array) -> State:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index, 1), state)


@functools.cache
def _reshape(function: Callable, policy: Trainable, count: int, mesh: Mesh, donate: bool = False) -> Callable:
    """`function`, compiled to give the state of `count` adapters in its shardings."""
    shardings = axes.shardings(state_shapes(policy, count, mesh))
    return jax.jit(function, out_shardings=shardings, donate_argnums=(0,) if donate else ())
