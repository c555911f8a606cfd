"""What joins a stage to the training loop, whatever is trained."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath
from jax.sharding import Mesh

from capo_jax.data.packing import ResponseGroup
from capo_jax.data.pipeline import RowStream
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.storage import Record
from capo_jax.training import checkpoints, costs
from capo_jax.training.inference import Runner
from capo_jax.training.loop import AdapterRun, Trainer
from capo_jax.training.step import Trainable, state_shapes
from capo_jax.training.tracking import Curve
from capo_jax.workdir.stages import CURVE_FILE, Attempt, Stage


def make_run(
    attempt: Attempt,
    stream: RowStream,
    initial: Callable[[], Tree],
    dev_nll: Callable[[Tree], float | None],
    is_light: bool = False,
) -> AdapterRun:
    curve = Curve(attempt.folder / CURVE_FILE, [folder / CURVE_FILE for folder in attempt.earlier], attempt.listener)
    saves = checkpoints.Checkpoints(attempt.folder, attempt.earlier, is_light)
    return AdapterRun(attempt.stage.owner, stream, initial, dev_nll, saves, curve)


def train(trainer: Trainer, attempts: Sequence[Attempt], runs: Sequence[AdapterRun]) -> Iterator[Record]:
    """Keeps one checkpoint of each run, and gives the part of its stage's record that names it."""

    def check_leases() -> None:
        for attempt in attempts:
            attempt.hold.check()

    title = f"{attempts[0].stage.name} {', '.join(run.name for run in runs)}"
    dataclasses.replace(trainer, before_save=check_leases).train(runs, title)
    for attempt, run in zip(attempts, runs, strict=True):
        attempt.hold.check()
        run.curve.save()
        final = run.checkpoints.keep_newest()
        yield {"checkpoint": f"{final.parent.name}/{final.name}"}


def mean_nll(runner: Runner, groups: Sequence[ResponseGroup]) -> Any:
    """None without groups."""
    tokens = sum(sum(map(len, group.responses)) - sum(group.given) for group in groups)
    return -sum(map(sum, runner.score(groups))) / tokens if groups else None


def cost(policy: Policy, stream: RowStream) -> Record:
    work = costs.measure(stream.visited())
    return {"steps": stream.steps, "tokens": work.tokens, "flops": costs.flops(policy, work)}


def files(stage: Stage) -> Record:
    """Where a finished stage's weights and curve are, from the work directory."""
    return {"checkpoint": stage.checkpoint.relative_to(stage.workdir).as_posix(), "curve": stage.relative(CURVE_FILE)}


def read_weights(checkpoint: epath.Path, trained: Trainable, mesh: Mesh) -> Tree:
    return checkpoints.read(checkpoint, {"weights": state_shapes(trained, 1, mesh).weights})["weights"]
