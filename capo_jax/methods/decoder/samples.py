"""Contrasts that a model writes for an annotator's training items. They are model-labelled."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

from capo_jax import seeds, storage
from capo_jax.data.contrasts import SAMPLED
from capo_jax.data.corpus import Annotation, Item
from capo_jax.methods.decoder.speakers import Speaker, Voice
from capo_jax.methods.inputs import Items
from capo_jax.steps.step import Step, title_of
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record
from capo_jax.training.inference import Prompts, generate_together

_SAMPLES_FILE = "samples.jsonl"


class Samples(Step):
    """`count` for each item, at temperature 1. Those that do not parse are dropped."""

    speaker: Speaker
    voices: tuple[Voice, ...]
    count: int
    seed: int

    @property
    def group(self) -> Hashable:
        return self.speaker.model

    def group_size(self, context: Context) -> int:
        return self.speaker.model.on(context).steps_that_infer

    @classmethod
    def run(cls, attempts: Sequence[Attempt["Samples"]], context: Context) -> Iterator[Record]:
        steps, codec = [attempt.step for attempt in attempts], attempts[0].step.speaker.model.codec
        requests = [(step.speaker.runner(context), step._prompts()) for step in steps]
        found = generate_together(requests, codec.max_response_tokens, codec.eos, title_of(steps))
        for attempt, own in zip(attempts, found, strict=True):
            answers = [list(filter(None, (codec.task.parse(codec.text(text.ids)) for text in texts))) for texts in own]
            keys = (voice.key(item) for voice in attempt.step.voices for item in voice.items)
            records = [{"item": key, "model_labelled": each} for key, each in zip(keys, answers, strict=True)]
            attempt.write_records(_SAMPLES_FILE, records)
            yield {"counts": {"samples_dropped": sum(attempt.step.count - len(each) for each in answers)}}

    def added_to(self, voices: Sequence[Voice], context: Context) -> tuple[Voice, ...]:
        """They follow each item's annotations. Where nothing runs, people's responses stand in for their length."""
        if context.is_dry:
            people = itertools.cycle(a[1:3] for voice in voices for item in voice.items for a in item.annotations)
            found = {v.key(item): list(itertools.islice(people, self.count)) for v in voices for item in v.items}
        else:
            records = storage.read_records(context.store[self].path(_SAMPLES_FILE))
            found = {record["item"]: record["model_labelled"] for record in records}

        def grown(voice: Voice, item: Item) -> Item:
            sampled = (Annotation(SAMPLED, *answer) for answer in found.get(voice.key(item), ()))
            return item._replace(annotations=(*item.annotations, *sampled))

        return tuple(voice._replace(items=Items(grown(voice, item) for item in voice.items)) for voice in voices)

    def _prompts(self) -> Prompts:
        asked, codec = [(voice, item) for voice in self.voices for item in voice.items], self.speaker.model.codec
        ids = [codec.prompt(item.inputs).ids + voice.cue for voice, item in asked]
        streams = [seeds.derive(self.seed, "contrast", voice.annotator, item.id) for voice, item in asked]
        return Prompts(ids, streams, [1.0] * self.count)
