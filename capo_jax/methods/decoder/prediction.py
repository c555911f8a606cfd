"""What all methods that decode a language model share: texts and likelihoods for held-out items."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import scipy.special

from capo_jax import seeds
from capo_jax.console import log
from capo_jax.data.corpus import Item
from capo_jax.data.encoding import Codec, Ids
from capo_jax.data.packing import ResponseGroup
from capo_jax.evaluation.predictions import Likelihood, Output, Prediction
from capo_jax.methods.decoder.in_format import outputs_in_format
from capo_jax.methods.method import Answering
from capo_jax.methods.setup import Setup
from capo_jax.settings.config import Reads
from capo_jax.storage import Record
from capo_jax.training.inference import Prompts, Runner, generate_together, score_together

_SAMPLING = Reads(sampling=["seed", "eval.samples", "eval.temperature"])


class Decoding(Answering):
    """A subclass says which model answers for an annotator, and what stands before its prompts."""

    tempers = True

    @property
    def needs(self) -> set[str]:
        return {"decoder"}

    def model_inputs(self, setup: Setup, annotator: str) -> Record:
        """All that `runner` and `preambles` depend on."""
        raise NotImplementedError

    def runner(self, setup: Setup, annotator: str) -> Runner:
        return setup.backbone.runner({})

    def preambles(self, setup: Setup, annotator: str, items: Sequence[Item]) -> list[str]:
        return [""] * len(items)

    def prediction_inputs(self, setup: Setup, annotator: str) -> Record:
        swaps = {"swaps": setup.swaps.digest} if setup.swaps else {}
        return _SAMPLING(setup.config) | self.model_inputs(setup, annotator) | swaps

    def predict(self, setup: Setup, annotators: Sequence[str], split: str) -> Iterator[tuple[list[Prediction], Record]]:
        """The annotators share batches."""
        codec, title = setup.codec, f"{self.name} on {split}"
        requests = [self._request(setup, annotator, split) for annotator in annotators]
        scores = score_together([(own.runner, own.groups(codec)) for own in requests], f"{title}, likelihoods")
        asked = [(own.runner, own.prompts) for own in requests]
        if any(own.runner.adapter for own in requests):
            outputs = _outputs(asked, codec, f"{title}, decoding")
        else:
            outputs = outputs_in_format(asked, scores, codec, f"{title}, decoding")
        for own, texts, logprobs in zip(requests, outputs, scores, strict=True):
            of_twins = dict(zip(own.twins, logprobs[len(own.items) :], strict=True))
            of_items = zip(own.items, texts, logprobs, strict=False)
            yield [_prediction(codec, *each, of_twins.get(each[0].id)) for each in of_items], own.counts

    def _request(self, setup: Setup, annotator: str, split: str) -> "_Request":
        codec, items = setup.codec, setup.held_out(split, annotator)
        preambles = self.preambles(setup, annotator, items)
        prompts = [codec.prompt(item.inputs, preamble) for item, preamble in zip(items, preambles, strict=True)]
        counts = {
            "prompts_cut": sum(prompt.cut for prompt in prompts),
            "responses_cut": sum(codec.response(a).cut for item in items for a in item.by(annotator)),
        }
        if any(counts.values()) and not setup.is_crowd:
            title = f"{self.name} {annotator} on {split}"
            log.warning("%s: %d prompts and %d responses were cut to their limits.", title, *counts.values())
        runner = self.runner(setup, annotator)
        noise = sampling(setup, annotator, split, runner.temperature)
        twins = {
            item.id: ids + runner.cue
            for item, preamble, prompt in zip(items, preambles, prompts, strict=True)
            if setup.swaps and (twin := setup.swaps.twin(item.inputs))
            if (ids := codec.prompt(twin, preamble).ids) != prompt.ids  # Its terms may have been cut off.
        }
        return _Request(runner, items, Prompts([prompt.ids + runner.cue for prompt in prompts], *noise), twins, counts)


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


def sampling(setup: Setup, annotator: str, split: str, scale: float = 1.0) -> tuple[list[int], list[float]]:
    """Each item's seed, and each text's temperature. Methods share the noise, which makes differences less noisy."""
    config, items = setup.config, setup.held_out(split, annotator)
    temperatures = [0.0, *[config.eval.temperature * scale] * config.eval.samples]
    return [seeds.derive(config.seed, "sample", split, item.id, annotator) for item in items], temperatures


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


def label_lines(codec: Codec, prompt: Ids) -> ResponseGroup:
    return ResponseGroup(prompt, tuple(map(codec.label, codec.task.labels)))


def scored_responses(codec: Codec, item: Item, prompt: Ids) -> ResponseGroup:
    """Each label's line, then each human response and its own label's line. They share their tokens in the row."""
    humans = (ids for own in map(codec.response, item.annotations) for ids in (own.ids, own.ids[: own.label_length]))
    return ResponseGroup(prompt, (*map(codec.label, codec.task.labels), *humans))


def _prediction(
    codec: Codec, item: Item, outputs: list[Output], scores: Sequence[float], of_twin: Sequence[float] | None
) -> Prediction:
    of_labels, of_humans = scores[: len(codec.task.labels)], scores[len(codec.task.labels) :]
    likelihoods = [
        Likelihood(whole, label, len(own.ids), own.label_length, len(codec.text(own.text_ids).encode()))
        for own, whole, label in zip(
            map(codec.response, item.annotations), of_humans[::2], of_humans[1::2], strict=True
        )
    ]
    twin = scipy.special.softmax(of_twin).tolist() if of_twin else []
    return Prediction(item.id, outputs[0], outputs[1:], scipy.special.softmax(of_labels).tolist(), likelihoods, twin)
