"""The reference pass: a frozen model scores every response to an annotator's training items, once."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from capo_jax import storage
from capo_jax.data import packing
from capo_jax.data.packing import ResponseGroup
from capo_jax.methods.decoder.training_data import Voice
from capo_jax.methods.setup import Setup
from capo_jax.storage import Record
from capo_jax.training import costs, hosts
from capo_jax.training.inference import Runner, score_together
from capo_jax.workdir.stages import Attempt, Job, Stage

_REFERENCE_FILE = "reference.jsonl"

Voices = Callable[[str], Iterable[Voice]]  # Of an owner.


def stage_of(model: Stage) -> Stage:
    """`model` is the stage that trained the frozen model."""
    return Stage(model.workdir, "reference", "reference", {"sft": model.key}, model.owner)


def jobs(setup: Setup, models: Sequence[Stage], runner: Callable[[str], Runner], voices: Voices) -> list[Job]:
    """`runner` gives an owner's frozen model."""
    work, cost = functools.partial(_score, setup, runner, voices), functools.partial(_cost, setup, voices)
    return Job.in_groups(list(map(stage_of, models)), work, setup.backbone.adapters_at_once, cost)


def read(model: Stage) -> dict[str, list[float]]:
    records = storage.read_records(stage_of(model).output(_REFERENCE_FILE))
    return {record["item"]: record["logprobs"] for record in records}


def response_groups(setup: Setup, voices: Iterable[Voice]) -> dict[str, ResponseGroup]:
    """By `Voice.key`. They cover every response, so one pass serves any contrast policy."""
    codec = setup.codec
    return {
        voice.key(item): ResponseGroup(
            codec.prompt(item.inputs).ids + voice.cue, tuple(codec.response(a).ids for a in item.annotations)
        )
        for voice in voices
        for item in voice.items
    }


def _cost(setup: Setup, voices: Voices, stage: Stage) -> Record:
    return _cost_of(setup, response_groups(setup, voices(stage.owner)).values())


def _cost_of(setup: Setup, groups: Iterable[ResponseGroup]) -> Record:
    length = setup.config.batch.row_length
    pieces = [piece for group in groups for piece in packing.split(group, length)]
    work = costs.measure(packing.lay_out([pieces[i] for i in row], length) for row in packing.assign(pieces, length))
    return {"tokens": work.tokens, "flops": costs.flops(setup.backbone.policy, work, training=False)}


def _score(setup: Setup, runner: Callable, voices: Voices, attempts: Sequence[Attempt]) -> Iterator[Record]:
    names = [attempt.stage.owner for attempt in attempts]
    groups = [response_groups(setup, voices(name)) for name in names]
    requests = [(runner(name), list(own.values())) for name, own in zip(names, groups, strict=True)]
    scores = score_together(requests, f"reference {', '.join(names)}")
    for attempt, items, own in zip(attempts, groups, scores, strict=True):
        records = [{"item": item, "logprobs": logprobs} for item, logprobs in zip(items, own, strict=True)]
        hosts.on_leader(functools.partial(storage.write_records, attempt.folder / _REFERENCE_FILE, records))
        yield _cost_of(setup, items.values())
