"""The reference pass: a frozen model scores every response to an annotator's training items, once."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from capo_jax import storage
from capo_jax.data import packing
from capo_jax.data.packing import ResponseGroup
from capo_jax.methods.decoder.speakers import Adapter, Sampled, Voice
from capo_jax.steps.step import Step, title_of
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record
from capo_jax.training import costs
from capo_jax.training.inference import score_together

_REFERENCE_FILE = "reference.jsonl"


class Reference(Step):
    """It covers every response, so one pass serves any contrast policy. It scores `by_token` if a loss reads that."""

    speaker: Adapter
    voices: tuple[Voice, ...]
    samples: Sampled | None = None
    by_token: bool = False

    @property
    def group(self) -> Hashable:
        return self.speaker.model, self.by_token

    def group_size(self, context: Context) -> int:
        return self.speaker.model.on(context).steps_that_infer

    @classmethod
    def run(cls, attempts: Sequence[Attempt["Reference"]], context: Context) -> Iterator[Record]:
        steps = [attempt.step for attempt in attempts]
        groups = [step.response_groups(context) for step in steps]
        requests = [(step.speaker.runner(context), list(own.values())) for step, own in zip(steps, groups, strict=True)]
        tokens = steps[0].speaker.model.codec.max_response_tokens * steps[0].by_token
        for attempt, own, scores in zip(
            attempts, groups, score_together(requests, title_of(steps), tokens), strict=True
        ):
            scores = list(map(_unpadded, own.values(), scores)) if tokens else scores
            pairs = zip(own, scores, strict=True)
            attempt.write_records(_REFERENCE_FILE, [{"item": item, "logprobs": logprobs} for item, logprobs in pairs])
            yield attempt.step.cost(context)

    def read(self, context: Context) -> dict[str, list[Any]]:
        records = storage.read_records(context.store[self].path(_REFERENCE_FILE))
        return {record["item"]: record["logprobs"] for record in records}

    def response_groups(self, context: Context) -> dict[str, ResponseGroup]:
        """By `Voice.key`."""
        codec, is_cued = self.speaker.model.codec, bool(self.speaker.embeddings)
        return {
            voice.key(item): ResponseGroup(
                codec.prompt(item.inputs).ids + voice.cue * is_cued,
                tuple(codec.response(a).ids for a in item.annotations),
            )
            for voice in (self.samples.added_to(self.voices, context) if self.samples else self.voices)
            for item in voice.items
        }

    def cost(self, context: Context) -> Record:
        """Counted once for the passes of all models over the same texts."""
        model, length = self.speaker.model, context.execution.row_length
        texts = model.codec_digest, self.samples, self.speaker.embeddings, *(own.items.digest for own in self.voices)
        work = context.once((texts, length), lambda: self._work(context, length), is_of_text=True)
        return {"tokens": work.tokens, "flops": costs.flops(model.on(context).policy, work, training=False)}

    def _work(self, context: Context, length: int) -> costs.Work:
        pieces = [piece for group in self.response_groups(context).values() for piece in packing.split(group, length)]
        rows = (packing.lay_out([pieces[i] for i in row], length) for row in packing.assign(pieces, length))
        return costs.measure(rows)


def _unpadded(group: ResponseGroup, logprobs: Sequence[list[float]]) -> list[list[float]]:
    return [own[: len(response)] for response, own in zip(group.responses, logprobs, strict=True)]
