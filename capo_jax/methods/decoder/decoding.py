"""What all methods that decode a language model share: texts and likelihoods for held-out items."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy
from ml_collections import ConfigDict

from capo_jax import seeds
from capo_jax.data.corpus import Item
from capo_jax.data.encoding import Codec, Ids
from capo_jax.data.packing import ResponseGroup
from capo_jax.data.swaps import Swaps
from capo_jax.evaluation.predictions import Likelihood, Output, Prediction
from capo_jax.methods.decoder.in_format import outputs_in_format
from capo_jax.methods.decoder.label_choice import label_lines, label_probabilities
from capo_jax.methods.decoder.speakers import Speaker, Tempered, Untrained
from capo_jax.methods.inputs import Inputs
from capo_jax.methods.method import Answering
from capo_jax.methods.scoring import Predict
from capo_jax.steps.step import title_of
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record
from capo_jax.training.inference import Prompts, Runner, generate_together, score_together


@dataclasses.dataclass(frozen=True)
class Sampling:
    seed: int
    samples: int
    temperature: float

    @classmethod
    def of(cls, config: ConfigDict) -> Self:
        return cls(config.seed, config.eval.samples, config.eval.temperature)

    def noise(self, step: Predict, scale: float = 1.0) -> tuple[list[int], list[float]]:
        """Each item's seed, and each text's temperature. Methods share the noise, which steadies their differences."""
        streams = [seeds.derive(self.seed, "sample", step.split, item.id, step.owner) for item in step.items]
        return streams, self.temperatures(scale)

    def temperatures(self, scale: float = 1.0) -> list[float]:
        """The greedy text comes first. With no samples, there is none."""
        return [0.0, *[self.temperature * scale] * self.samples] if self.samples else []


class Decode(Predict):
    """`preambles` stand before the items' prompts. With `swaps`, the labels of the items' twins are scored too."""

    speaker: Speaker
    preambles: tuple[str, ...]
    sampling: Sampling
    swaps: Swaps | None

    @property
    def role(self) -> str:
        return super().role + (f" at {self.speaker.temperature}" if isinstance(self.speaker, Tempered) else "")

    @property
    def group(self) -> Hashable:
        inner = self.speaker.speaker if isinstance(self.speaker, Tempered) else self.speaker
        return self.speaker.model, isinstance(inner, Untrained), bool(self.sampling.samples)

    def group_size(self, context: Context) -> int:
        return self.speaker.model.on(context).steps_that_infer

    @classmethod
    def run(cls, attempts: Sequence[Attempt["Decode"]], context: Context) -> Iterator[Record]:
        steps = [attempt.step for attempt in attempts]
        codec, title, requests = steps[0].speaker.model.codec, title_of(steps), [s.request(context) for s in steps]
        scores = score_together([(own.runner, own.groups(codec)) for own in requests], f"{title}, likelihoods")
        asked = [(own.runner, own.prompts) for own in requests]
        if codec.task.explains_first:
            labelled = [(own.runner, [*own.prompts.ids, *own.twins.values()]) for own in requests]
            shares = [own.tolist() for own in label_probabilities(labelled, codec, f"{title}, labels")]
        else:  # The labels' lines were scored with the responses.
            shares = [
                [scipy.special.softmax(each[: len(codec.task.labels)]).tolist() for each in own] for own in scores
            ]
        if not steps[0].sampling.samples:
            outputs: list[list[list[Output]]] = [[[] for _ in own.items] for own in requests]
        elif any(own.runner.adapter for own in requests):
            outputs = _outputs(asked, codec, f"{title}, decoding")
        else:
            outputs = outputs_in_format(asked, shares, codec, f"{title}, decoding")
        for attempt, own, texts, logprobs, labels in zip(attempts, requests, outputs, scores, shares, strict=True):
            of_twins = dict(zip(own.twins, labels[len(own.items) :], strict=True))
            of_items = zip(own.items, texts, logprobs, labels, strict=False)
            attempt.step.save(attempt, (_prediction(codec, *each, of_twins.get(each[0].id, [])) for each in of_items))
            yield {"counts": own.counts}

    def request(self, context: Context) -> "_Request":
        codec, items, runner = self.speaker.model.codec, self.items, self.speaker.runner(context)
        prompts = [codec.prompt(item.inputs, preamble) for item, preamble in zip(items, self.preambles, strict=True)]
        counts = {
            "prompts_cut": sum(prompt.cut for prompt in prompts),
            "responses_cut": sum(codec.response(a).cut for item in items for a in item.by(self.owner)),
        }
        twins = {
            item.id: ids + runner.cue
            for item, preamble, prompt in zip(items, self.preambles, prompts, strict=True)
            if self.swaps and (twin := self.swaps.twin(item.inputs))
            if (ids := codec.prompt(twin, preamble).ids) != prompt.ids  # Its terms may have been cut off.
        }
        noise = self.sampling.noise(self, runner.temperature)
        return _Request(runner, items, Prompts([prompt.ids + runner.cue for prompt in prompts], *noise), twins, counts)


class Decoding(Answering):
    """A subclass says which model answers for an annotator, and what stands before its prompts."""

    tempers = True

    @property
    def needs(self) -> set[str]:
        return {"decoder"}

    def speaker(self, cell: Inputs, annotator: str) -> Speaker:
        return Untrained(cell.language_model)

    def preambles(self, cell: Inputs, annotator: str, split: str) -> Sequence[str]:
        return [""] * len(cell.held_out(split, annotator))

    def prediction(self, cell: Inputs, annotator: str, split: str) -> Predict:
        own = self.speaker(cell, annotator), tuple(self.preambles(cell, annotator, split))
        return Decode(*self.place(cell, annotator, split), *own, Sampling.of(cell.config), cell.swaps)


def at_temperature(step: Predict, temperature: float) -> Predict:
    """At 1, it is the step itself."""
    assert isinstance(step, Decode)
    return step if temperature == 1 else dataclasses.replace(step, speaker=Tempered(step.speaker, temperature))


def without_text(step: Predict) -> Predict:
    assert isinstance(step, Decode)
    return dataclasses.replace(step, sampling=Sampling(0, 0, 1.0), swaps=None)


class _Request(NamedTuple):
    """All that is asked of one annotator's model. `twins` are prompts with their terms swapped, by item."""

    runner: Runner
    items: Sequence[Item]
    prompts: Prompts
    twins: dict[str, Ids]
    counts: Record

    def groups(self, codec: Codec) -> list[ResponseGroup]:
        of_items = [scored_responses(codec, *pair) for pair in zip(self.items, self.prompts.ids, strict=True)]
        return of_items + [label_lines(codec, twin) for twin in self.twins.values()]


def generate_outputs(
    runner: Runner,
    codec: Codec,
    prompts: Sequence[Ids],
    streams: Sequence[int],
    temperatures: Sequence[float],
    title: str,
) -> list[list[Output]]:
    return _outputs([(runner, Prompts(prompts, streams, temperatures))], codec, title)[0]


def _outputs(requests: Sequence[tuple[Runner, Prompts]], codec: Codec, title: str) -> list[list[list[Output]]]:
    return [
        [[Output.parse(codec.task, codec.text(text.ids), text.stopped) for text in texts] for texts in own]
        for own in generate_together(requests, codec.max_response_tokens, codec.eos, title)
    ]


def scored_responses(codec: Codec, item: Item, prompt: Ids) -> ResponseGroup:
    """Each label's line, then each human response and its own first line. They share their tokens in the row."""
    humans = (ids for own in map(codec.response, item.annotations) for ids in (own.ids, own.ids[: own.first_length]))
    return ResponseGroup(prompt, (*map(codec.label, codec.task.labels), *humans))


def _prediction(
    codec: Codec, item: Item, outputs: list[Output], scores: Sequence[float], labels: list[float], twin: list[float]
) -> Prediction:
    wholes, firsts = np.reshape(scores[len(labels) :], (-1, 2)).T
    of_labels = wholes - firsts if codec.task.explains_first else firsts
    likelihoods = [
        Likelihood(whole, label, len(own.ids), own.label_length, len(codec.text(own.text_ids).encode()))
        for own, whole, label in zip(
            map(codec.response, item.annotations), wholes.tolist(), of_labels.tolist(), strict=True
        )
    ]
    return Prediction(item.id, outputs[0] if outputs else None, outputs[1:], labels, likelihoods, twin)
