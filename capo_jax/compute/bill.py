"""What a sweep will cost, size by size: the groups that one worker would run, and the time that each takes."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from capo_jax.compute import forecast, planning
from capo_jax.compute.forecast import Cost
from capo_jax.compute.programs import TrainStep
from capo_jax.compute.rates import Load, Rates, load_of
from capo_jax.compute.topologies import Topology, find_topologies
from capo_jax.data.packing import ResponseGroup
from capo_jax.methods.decoder.decoding import Decode, scored_responses
from capo_jax.methods.decoder.matched import Match
from capo_jax.methods.decoder.reference import Reference
from capo_jax.methods.decoder.samples import Samples
from capo_jax.methods.decoder.train import Train, trimmed_length
from capo_jax.methods.experiment import Experiment, by_model
from capo_jax.methods.inputs import Library
from capo_jax.methods.scoring import ScoreAnswers
from capo_jax.methods.tuning.search import likely_rounds
from capo_jax.settings.config import result_settings
from capo_jax.steps import executor
from capo_jax.steps.step import Step
from capo_jax.steps.store import Context
from capo_jax.training import meshes
from capo_jax.workdir.cells import Cell

PARTS = ("tuning", "training", "evaluation", "compiling", "host")

_PASSES_TO_MATCH = 6
# The host's work, in compilations of a training step.
_HOST = {"size": 0.5, "cell": 0.5, "checkpoint": 0.02, "step": 0.002, "answer": 0.0005}
_COMPILES = {Train: 1.0, Reference: 0.3, Samples: 1.0, Decode: 1.0, Match: 0.3}


class Group(NamedTuple):
    steps: list[Step]
    cells: list[int]
    is_trial: bool


class CellCost(NamedTuple):
    """
    Attributes:
        cost: Of the steps that no earlier cell has.
        shared: For each kind of step that an earlier cell has, that cell.
    """

    cell: Cell
    cost: Cost
    shared: dict[str, int]
    is_whole: bool


@dataclasses.dataclass
class Bill:
    """Of the cells that share a model and ask for the same hardware.

    Attributes:
        topology: None for this machine's devices.
        seconds: By part. All chips are held for all of them.
        tokens: Of training, in so many token `slots`, of which `idle_slots` are in rows that no adapter has.
    """

    model: str
    parameters: int
    topology: Topology | None
    chips: int
    dtype: str
    rates: Rates
    cells: list[CellCost] = dataclasses.field(default_factory=list)
    groups: list[Group] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    memory_bytes: float = 0.0
    remat: bool = False
    tokens: int = 0
    slots: int = 0
    idle_slots: int = 0
    _programs: set[Any] = dataclasses.field(default_factory=set)

    @property
    def chip_hours(self) -> float:
        return self.chips * sum(self.seconds.values()) / 3600

    @property
    def fill(self) -> float:
        return self.tokens / self.slots if self.slots else math.nan

    @property
    def warning(self) -> str:
        if self.idle_slots <= self.slots / 10:
            return ""
        return (
            f"{self.model} leaves its {self.chips} chips with no row for {self.idle_slots / self.slots:.0%} of its "
            "training. Ask for fewer, or raise batch.rows."
        )

    def add(self, group: Group, context: Context) -> None:
        steps, first = group.steps, group.steps[0]
        self.groups.append(group)
        self.on_host("step", len(steps))
        program, load = first.group, Load()
        if isinstance(first, Train):
            program, load = self._training([step for step in steps if isinstance(step, Train)], context)
        for step in steps:
            load = load.plus(_inference(step, context))
            if isinstance(step, ScoreAnswers):
                self.on_host("answer", sum(len(own.items) for own in step.predictions))
        part = "tuning" if group.is_trial else "training" if isinstance(first, Train | Reference) else "evaluation"
        self.seconds[part] += self.rates.seconds(load) / self.chips
        if kind := next((kind for kind in _COMPILES if isinstance(first, kind)), None):
            self.seconds["compiling"] += (
                _COMPILES[kind] * self.rates.compile_seconds * ((kind, program) not in self._programs)
            )
            self._programs.add((kind, program))

    def on_host(self, what: str, count: float) -> None:
        self.seconds["host"] += _HOST[what] * count * self.rates.compile_seconds

    def _training(self, steps: Sequence[Train], context: Context) -> tuple[Any, Load]:
        """With what tells its program from others."""
        mesh, recipe = steps[0].model.on(context).mesh, steps[0].recipe(context, len(steps))
        rows, length = [step.rows(context) for step in steps], trimmed_length(steps, context)
        streams = [step.optimizer.stream(own) for step, own in zip(steps, rows, strict=True)]
        turns, updates = max(stream.steps for stream in streams), sum(stream.steps for stream in streams)
        size, tokens = recipe.batch_rows(len(steps), mesh), sum(step.cost(context)["tokens"] for step in steps)
        skips_empty = recipe.microbatches == size  # Each row is then a pass of its own.
        slots = length * (sum(stream.length for stream in streams) if skips_empty else turns * size)
        self.tokens, self.slots = self.tokens + tokens, self.slots + slots
        self.idle_slots += 0 if skips_empty else length * turns * (size - len(steps) * recipe.rows_per_adapter)
        program = TrainStep(recipe, len(steps), length, context.execution.contrast_slots, mesh)
        self.memory_bytes = max(self.memory_bytes, program.estimated_bytes())
        self.remat |= recipe.policy.model.remat
        self.on_host("checkpoint", len(steps))
        passes = slots / length if skips_empty else turns * recipe.microbatches * self.chips
        load = load_of(recipe.policy, slots, length, tokens / 2, passes, updates)
        return (recipe.policy, recipe.objective.split()[0], recipe.optimizer, len(steps), length), load


def bills(cells: Sequence[Cell]) -> Iterator[Bill]:
    library, owners, of_text = Library(dry=True), dict[Step, int](), dict[Any, Any]()
    for alike in by_model(cells):
        by_hardware = collections.defaultdict(list)
        for cell in alike:
            by_hardware[cell.settings["hardware.devices"]].append(cell)
        yield from (_bill(own, name, library, owners, of_text) for name, own in by_hardware.items())


def _bill(cells: Sequence[Cell], devices: str, library: Library, owners: dict[Step, int], of_text: dict) -> Bill:
    experiments = {cell.number: planning.experiment_for(cell.settings, bool(devices), library) for cell in cells}
    first = experiments[cells[0].number]
    topology = planning.smallest_fitting(cells[0].settings, find_topologies(devices), library) if devices else None
    described = None
    if topology:
        described = planning.mesh_for(first, topology, topology.chip.memory, is_abstract=True), topology.chip.memory
    kind, dtype = topology.chip.kind if topology else jax.devices()[0].device_kind, first.subject.model.dtype
    chips, parameters = topology.chips if topology else first.subject.mesh.size, first.subject.parameters["total"]
    bill = Bill(cells[0].settings["model.name"], parameters, topology, chips, dtype, Rates.of(kind, dtype))
    bill.on_host("size", 1)
    bill.on_host("cell", len(cells))

    executions = {own.execution for own in experiments.values()}
    contexts = {own: Context(forecast.NOWHERE, own._replace(described=described), True, of_text) for own in executions}
    having, done = {number: set(own.steps) for number, own in experiments.items()}, set[str]()
    for wanted, is_trial in _rounds(cells, experiments):
        graph = {step: contexts[own.execution] for step, own in reversed(wanted)}
        for steps in executor.groups({step: graph[step].execution for step, _ in wanted}, forecast.NOWHERE, done):
            numbers = [number for number, own in having.items() if own.intersection(steps)]
            bill.add(Group(steps, numbers, is_trial), graph[steps[0]])
    for cell in cells:
        own, number = experiments[cell.number], cell.number
        costs = forecast.step_costs(own, contexts[own.execution])
        shared = {step.title: owners[step] for step in costs if owners.setdefault(step, number) != number}
        cost = forecast.total([each for step, each in costs.items() if owners[step] == number])
        bill.cells.append(CellCost(cell, cost, shared, None not in costs.values()))
    return bill


def _rounds(cells: Sequence[Cell], experiments: dict[int, Experiment]) -> Iterator[tuple[list, bool]]:
    """The steps that are wanted at one time, each with its experiment, and whether they are a search's."""
    searched: dict[tuple, Experiment] = {}
    for cell in (cell for cell in cells if cell.settings["tune.keys"]):
        searched.setdefault(tuple(result_settings(cell.settings | {"seed": 0}).items()), experiments[cell.number])
    for own in searched.values():
        yield from (([(step, own) for step in steps], True) for steps in likely_rounds(own))
    yield [(step, own) for own in experiments.values() for step in own.steps], False


def _inference(step: Step, context: Context) -> Load:
    """Of all that it scores and decodes."""
    if isinstance(step, Train):
        rows = step.rows(context)
        times = math.ceil(step.optimizer.stream(rows).steps / step.measured_every(rows, context))
        return _scoring(step, step.watched(context), context, times + _PASSES_TO_MATCH * bool(step.control))
    if isinstance(step, Match):
        return _scoring(step, step.base.dev.groups(context), context, _PASSES_TO_MATCH)
    if isinstance(step, Reference):
        return _scoring(step.speaker, list(step.response_groups(context).values()), context)
    if isinstance(step, Decode | Samples):
        codec = step.speaker.model.codec
        items = step.items if isinstance(step, Decode) else [item for voice in step.voices for item in voice.items]
        codec.expect(items)
        groups = [scored_responses(codec, item, codec.prompt(item.inputs).ids) for item in items]
        texts = len(step.sampling.temperatures()) if isinstance(step, Decode) else step.count
        return _scoring(step.speaker, groups, context, isinstance(step, Decode)).plus(
            _decoding(step.speaker, groups, texts, context)
        )
    return Load()


def _scoring(speaker: Any, groups: Sequence[ResponseGroup], context: Context, times: float = 1) -> Load:
    backbone, length, tokens = speaker.model.on(context), context.execution.row_length, sum(g.size for g in groups)
    rows, at_once = math.ceil(tokens / length), 1 if meshes.is_cpu(backbone.mesh) else context.execution.rows_per_device
    return load_of(backbone.policy, times * rows * length, length, times * tokens / 2, times * rows / at_once)


def _decoding(speaker: Any, groups: Sequence[ResponseGroup], texts: int, context: Context) -> Load:
    """Each text is taken to be as long as the longest that a person wrote for its item."""
    policy, prompts = speaker.model.on(context).policy, sum(len(group.prompt) for group in groups) * bool(texts)
    written = texts * sum(max(map(len, group.responses)) for group in groups)
    passes = written / (max(texts, 1) * 4 * context.execution.prompts_per_device)
    return load_of(policy, prompts + written, context.execution.row_length, written, passes)
