"""What joins a step to the training loop, whatever is trained."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from capo_jax.data.packing import AnyRows, ResponseGroup
from capo_jax.data.pipeline import RowStream
from capo_jax.errors import CapoError, RunError
from capo_jax.models import axes
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.settings import registry
from capo_jax.steps.step import Value, title_of
from capo_jax.steps.store import CURVE_FILE, Attempt
from capo_jax.storage import Record
from capo_jax.training import checkpoints, costs
from capo_jax.training.inference import Runner
from capo_jax.training.loop import AdapterRun, Hyperparameters, Trainer
from capo_jax.training.optimizers import Adam, Rule
from capo_jax.training.step import Trainable
from capo_jax.training.tracking import Curve

LARGE_GROUP = 8  # A larger one saves plain files.


class Optimizer(Value):
    """`rows` are those of a step, and `seed` orders them."""

    learning_rate: float
    epochs: float
    seed: int
    rows: int
    warmup: float
    schedule: str
    clip_norm: float
    weight_decay: float
    rule: Rule

    @classmethod
    def of(cls, config: ConfigDict, learning_rate: float, epochs: float, seed: int, **others: Any) -> Self:
        """`others` take the place of `optimizer.*` keys."""
        own = {key: config.optimizer[key] for key in ("warmup", "schedule", "clip_norm", "weight_decay")}
        rule = registry.bound("optimizer", config.optimizer.name, config) or Adam(
            config.optimizer.b1, config.optimizer.b2
        )
        return cls(learning_rate, epochs, seed, config.batch.rows, rule=rule, **own | others)

    @property
    def compiled(self) -> tuple[int, float, float, Rule]:
        """Those that are part of the program, so that a group must share them."""
        return self.rows, self.clip_norm, self.weight_decay, self.rule

    def stream(self, rows: Sequence[AnyRows]) -> RowStream:
        return RowStream(rows, self.seed, self.epochs, self.rows)

    def run(
        self,
        attempt: Attempt,
        rows: Sequence[AnyRows],
        initial: Callable[[], Tree],
        dev_nll: Callable[[Tree], float | None],
        eval_every: int,
        numbers: Mapping[str, Any] | None = None,
        keeps_best: bool = False,
        is_light: bool = False,
    ) -> AdapterRun:
        stream, earlier = self.stream(rows), attempt.earlier
        own = Hyperparameters(stream.steps, self.learning_rate, self.warmup, self.schedule, numbers)
        curve = Curve(attempt.folder / CURVE_FILE, [folder / CURVE_FILE for folder in earlier], attempt.listener)
        saves, name = checkpoints.Checkpoints(attempt.folder, earlier, is_light), title_of([attempt.step])
        return AdapterRun(name, stream, own, initial, dev_nll, saves, curve, eval_every, keeps_best, attempt.check)


def train(
    trainer: Trainer, attempts: Sequence[Attempt], runs: Sequence[AdapterRun], records: Sequence[Record]
) -> Iterator[Record | CapoError]:
    """Keeps one checkpoint of each run, and gives its record with that added, or else its error."""
    errors: list[RunError | None] = trainer.train(runs, title_of([attempt.step for attempt in attempts]))
    for run, record, error in zip(runs, records, errors, strict=True):
        run.before_save()
        run.curve.save()
        yield error or record | kept(run.checkpoints)


def kept(saves: checkpoints.Checkpoints) -> Record:
    final = saves.keep_newest()
    return {"checkpoint": f"{final.parent.name}/{final.name}"}


def mean_nll(runner: Runner, groups: Sequence[ResponseGroup]) -> Any:
    """None without groups."""
    return -sum(map(sum, runner.score(groups))) / scored_tokens(groups) if groups else None


def scored_tokens(groups: Sequence[ResponseGroup]) -> int:
    return sum(sum(map(len, group.responses)) - sum(group.given) for group in groups)


def cost(policy: Policy, stream: RowStream, work: costs.Work | None = None) -> Record:
    work = work or costs.measure(stream.visited())
    return {"steps": stream.steps, "tokens": work.tokens, "flops": costs.flops(policy, work)}


def read_weights(checkpoint: epath.Path, trained: Trainable, mesh: Mesh) -> Tree:
    return checkpoints.read(checkpoint, {"weights": axes.place(trained.declare(), jnp.float32, mesh)})["weights"]
