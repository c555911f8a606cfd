"""The training loop: feeds the step, watches it, and saves. It knows nothing of the graph or of configs."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh

from capo_jax.data import pipeline
from capo_jax.data.packing import AnyRows
from capo_jax.errors import Diverged, Hopeless, Preempted, RunError
from capo_jax.models import adapters, axes
from capo_jax.models.axes import Tree
from capo_jax.progress import progress_bar
from capo_jax.training import hosts, meshes
from capo_jax.training.checkpoints import Checkpoints, Held
from capo_jax.training.optimizers import Rule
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


class Hyperparameters(NamedTuple):
    """Those in which adapters that train together may differ. They are inputs of the compiled step.

    Attributes:
        warmup: The share of the steps over which the learning rate rises.
        schedule: How it falls after that, by its name in `SCHEDULES`.
        numbers: The objective's, as its `split` gives them. By default, those of the recipe.
    """

    steps: int
    learning_rate: float
    warmup: float = 0.0
    schedule: str = "linear"
    numbers: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class AdapterRun:
    """One adapter's part in a run.

    Attributes:
        initial: Makes its starting weights. Not called on a resume.
        dev_nll: Of given weights, every `eval_every` steps.
        keeps_best: Ends with the checkpoint at which that was lowest.
        patience: If not 0, its start counts as a checkpoint, and it ends so many steps after its best.
        is_hopeless: Of the share of its steps that it has taken, and the dev NLL that it would keep. It then ends.
        before_save: Called before anything is written. It may raise, to stop the run.
    """

    name: str
    stream: pipeline.RowStream
    hyperparameters: Hyperparameters
    initial: Callable[[], Tree]
    dev_nll: Callable[[Tree], float | None]
    checkpoints: Checkpoints
    curve: Curve
    eval_every: int = 50
    keeps_best: bool = False
    before_save: Callable[[], None] = lambda: None
    patience: int = 0
    is_hopeless: Callable[[float, float], bool] = lambda *_: False

    @property
    def measured(self) -> dict[int, float]:
        """Dev NLL, by step."""
        return {point["step"]: point["dev_nll"] for point in self.curve.points if "dev_nll" in point}

    @property
    def best_step(self) -> int | None:
        return min(own := self.measured, key=own.__getitem__, default=None) if self.keeps_best else None


@dataclasses.dataclass(frozen=True)
class Trainer:
    """It saves every so many minutes, on SIGTERM, and every `checkpoint_every` steps unless that is 0."""

    recipe: Recipe
    base: Tree
    mesh: Mesh
    checkpoint_every: int = 0
    checkpoint_minutes: float = 10.0

    def train(self, runs: Sequence[AdapterRun], title: str) -> list[RunError | None]:
        """Takes each run from its own newest checkpoint to its last step, which is saved.

        One that diverges stops no other. Returns the error of each that did.
        """
        with contextlib.ExitStack() as stack:
            for run in runs:
                stack.callback(run.checkpoints.close)
            state = self.start([self._resume(run) for run in runs])
            starts = np.asarray(state.optimizer.count).tolist()
            for index, (run, start) in enumerate(zip(runs, starts, strict=True)):
                run.curve.resume(start)
                run.checkpoints.best = run.best_step
                if run.patience and not start and (nll := run.dev_nll(self._own(state, index).weights)) is not None:
                    run.curve.add({"step": 0, "dev_nll": nll})
                if not run.stream.steps or (run.best_step == 0 and not start):
                    self._save(run, 0, self._own(state, index))
            streams = [run.stream for run in runs]
            total = max(stream.steps for stream in streams)
            left = [stream.steps - start for stream, start in zip(streams, starts, strict=True)]
            advance = stack.enter_context(progress_bar(title, total, total - max(left)))
            recorder = _Recorder(runs, starts, advance)

            stop, alarm = False, hosts.Alarm(60 * self.checkpoint_minutes)
            batches = (self._without(recorder.ended, len(runs), rows) for rows in self.batches(streams, starts))
            stepping = self.steps(state, batches, [run.hyperparameters for run in runs])
            for taken, (state, metrics) in enumerate(stepping, start=1):
                recorder.add(metrics)
                stop = hosts.should_stop()
                is_due = stop or alarm.rings(taken)
                for index, run in enumerate(runs):
                    self._attend_to(run, index, starts[index] + taken, state, recorder, is_due)
                if stop or all(index in recorder.ended or taken >= own for index, own in enumerate(left)):
                    break
            for run in runs:
                self._save_held(run)
                run.checkpoints.wait()
        if stop:
            raise Preempted(f"Stopped on SIGTERM, with {title} saved. Run the same command to continue.")
        return [recorder.ended.get(index) for index in range(len(runs))]

    def batches(self, streams: Sequence[pipeline.RowStream], starts: Sequence[int]) -> Iterable[AnyRows]:
        """This process's part of each global batch."""
        size = self.recipe.batch_rows(len(streams), self.mesh)
        return pipeline.batches(streams, starts, meshes.local_slots(size, self.mesh))

    def steps(
        self, state: State, batches: Iterable[AnyRows], adapters: Sequence[Hyperparameters]
    ) -> Iterator[tuple[State, Metrics]]:
        """Dispatches one step after another, and waits for none. Each state is donated to the next step."""
        train_step, objective = make_step(self.recipe, len(adapters), self.mesh), self.recipe.objective
        schedule = Schedule(
            np.array([own.learning_rate for own in adapters], np.float32),
            np.array([own.warmup * own.steps for own in adapters]).astype(np.int32),
            np.array([own.steps for own in adapters], np.int32),
            np.array([list(SCHEDULES).index(own.schedule) for own in adapters], np.int32),
        )
        each = [own.numbers or objective.split()[1] for own in adapters]
        numbers = {name: np.array([own[name] for own in each], np.float32) for name in each[0]}
        inputs = meshes.put_replicated((schedule, numbers), self.mesh)
        size = self.recipe.batch_rows(len(adapters), self.mesh)
        for rows in batches:
            with jax.set_mesh(self.mesh):
                state, metrics = train_step(self.base, state, meshes.put_batch(rows, size, self.mesh), *inputs)
            yield state, {name: values for name, values in metrics.items() if objective.reports(name)}

    def start(self, parts: list[State | Tree]) -> State:
        """From each adapter's saved state, or its first weights. A whole model is donated, to spare a copy."""
        is_whole = self._is_whole(len(parts))
        return _reshape(_join, self.recipe.policy, self.recipe.optimizer, len(parts), self.mesh, donate=is_whole)(parts)

    def _is_whole(self, adapters: int) -> bool:
        return adapters == 1 and not getattr(self.recipe.policy, "rank", 0)

    def _without(self, ended: Collection[int], adapters: int, rows: AnyRows) -> AnyRows:
        """Takes the targets from those that have ended early, so that a CPU skips their rows."""
        if not ended:
            return rows
        slots = meshes.local_slots(self.recipe.batch_rows(adapters, self.mesh), self.mesh)
        is_live_B = np.array([slot // self.recipe.rows_per_adapter not in ended for slot in slots])
        return cast(Any, rows)._replace(is_target=rows.is_target & is_live_B[:, None])

    def _resume(self, run: AdapterRun) -> State | Tree:
        shapes = state_shapes(self.recipe.policy, 1, self.mesh, self.recipe.optimizer)
        return run.checkpoints.restore(shapes, run.stream.steps) or run.initial()

    def _attend_to(
        self, run: AdapterRun, index: int, step: int, state: State, recorder: "_Recorder", is_due: bool
    ) -> None:
        """Evaluates and saves one run, if either is due after `step`."""
        is_last = step == run.stream.steps
        evaluate = is_last or step % run.eval_every == 0
        save = is_last or is_due or (self.checkpoint_every > 0 and step % self.checkpoint_every == 0)
        if step > run.stream.steps or not (evaluate or save):
            return
        recorder.drain()  # So that a state made by a non-finite step is never saved.
        if index in recorder.ended:
            return
        own = self._own(state, index)
        if evaluate and (nll := run.dev_nll(own.weights)) is not None:
            if not math.isfinite(nll):
                recorder.ended[index] = _diverged(run, step, "dev NLL")
                return
            run.curve.add({"step": step, "dev_nll": nll})
            recorder.dev_nlls[index] = nll
            if not is_last and run.is_hopeless(step / run.stream.steps, run.measured[run.best_step or step]):
                recorder.ended[index] = Hopeless(f"{run.name} was far behind at step {step}, and was stopped.")
            elif run.patience and step - (run.best_step or 0) >= run.patience:
                recorder.ended[index] = None
        if index not in recorder.ended and step == run.best_step:
            save |= self._is_whole(len(recorder.runs))  # The devices have no room to take it back.
            run.checkpoints.held = None if save else Held(step, own)
        if save:
            self._save_held(run)
        if index not in recorder.ended and save:
            self._save(run, step, own)
        recorder.restart_clock()

    def _own(self, state: State, index: int) -> State:
        alone = len(state.optimizer.count) == 1  # A whole model's state is too large to copy.
        select = _reshape(_select, self.recipe.policy, self.recipe.optimizer, 1, self.mesh)
        return state if alone else select(state, index)

    def _save_held(self, run: AdapterRun) -> None:
        """Before any later checkpoint, so that a resume from that finds the best."""
        if held := run.checkpoints.held:
            run.checkpoints.held = None
            self._save(run, held.step, held.on_devices())

    def _save(self, run: AdapterRun, step: int, state: State) -> None:
        run.before_save()
        run.curve.save()
        run.checkpoints.save(step, state, is_last=step == run.stream.steps)
        run.checkpoints.best = run.best_step


class _Recorder:
    """Reads each step's metrics one step late, so that the device never waits for the host."""

    def __init__(self, runs: Sequence[AdapterRun], starts: Sequence[int], advance: Callable[..., None]) -> None:
        self.runs, self._advance = runs, advance
        self.ended: dict[int, RunError | None] = {}  # The runs that have ended early, each with its error if any.
        self.dev_nlls: dict[int, float] = {}  # The latest of each.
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
        tokens = float(metrics["tokens"].sum())
        speed = tokens / (time.perf_counter() - self._clock)
        self.restart_clock()
        self._steps, losses = [step + 1 for step in self._steps], []
        for index, (run, step) in enumerate(zip(self.runs, self._steps, strict=True)):
            if step <= run.stream.steps and index not in self.ended:
                point = {name: values[index].item() for name, values in metrics.items()}
                if math.isfinite(point["loss"] + point["grad_norm"]):
                    run.curve.add({"step": step, **point, "tokens_per_second": speed})
                    losses.append(point["loss"])
                else:
                    self.ended[index] = _diverged(run, step, "loss or its gradient")
        figures = {"loss": losses, "dev_nll": list(self.dev_nlls.values())}
        self._advance(tokens, **{name: statistics.fmean(values) for name, values in figures.items() if values})


def _diverged(run: AdapterRun, step: int, what: str) -> Diverged:
    return Diverged(
        f"The {what} is not finite for {run.name} at step {step}. "
        "The last good checkpoint is kept. Try a lower learning rate."
    )


def _join(optimizer: Rule, parts: list[State | Tree]) -> State:
    return adapters.stack([part if isinstance(part, State) else fresh_state(part, optimizer) for part in parts])


def _select(_: Rule, state: State, index: jax.Array) -> State:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index, 1), state)


@functools.cache
def _reshape(
    function: Callable, policy: Trainable, optimizer: Rule, count: int, mesh: Mesh, donate: bool = False
) -> Callable:
    """`function`, compiled to give the state of `count` adapters in its shardings."""
    shardings = axes.shardings(state_shapes(policy, count, mesh, optimizer))
    return jax.jit(functools.partial(function, optimizer), out_shardings=shardings, donate_argnums=(0,) * donate)
