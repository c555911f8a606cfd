"""How likely a model finds each label, whether that comes before the explanation or after it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from capo_jax import seeds
from capo_jax.data.encoding import Codec, Ids
from capo_jax.data.packing import ResponseGroup
from capo_jax.training.inference import Prompts, Runner, generate_together, score_together

_DRAWS = 8  # Explanations over which a later label's probabilities are averaged.


class Explained(NamedTuple):
    explanation: str
    stopped: bool
    label_logprobs: list[float]


def label_lines(codec: Codec, prompt: Ids) -> ResponseGroup:
    return ResponseGroup(prompt, tuple(map(codec.label, codec.task.labels)))


def label_probabilities(
    requests: Sequence[tuple[Runner, Sequence[Ids]]], codec: Codec, title: str | None = None
) -> list[np.ndarray]:
    """For each runner, [its prompts, labels]."""
    shape = -1, _DRAWS if codec.task.explains_first else 1, len(codec.task.labels)
    if codec.task.explains_first:
        drawn = [
            (runner, Prompts(ids, [seeds.derive(0, "label", str(own)) for own in ids], [runner.temperature] * _DRAWS))
            for runner, ids in requests
        ]
        scores = [[each.label_logprobs for texts in own for each in texts] for own in explained(drawn, codec, title)]
    else:
        scores = score_together([(runner, [label_lines(codec, own) for own in ids]) for runner, ids in requests], title)
    return [scipy.special.softmax(np.reshape(own, shape), axis=-1).mean(axis=1) for own in scores]


def explained(
    requests: Sequence[tuple[Runner, Prompts]], codec: Codec, title: str | None
) -> list[list[list[Explained]]]:
    """By request, prompt and temperature: an explanation that the model writes, and the labels after it."""
    opening = codec.plain("Explanation:")
    opened = [(runner, own._replace(ids=[ids + opening for ids in own.ids])) for runner, own in requests]
    room = max(codec.max_response_tokens - len(opening) - codec.longest_label, 1)
    found = generate_together(opened, room, codec.eos, title, lambda ids: "\n" in codec.text(ids))

    def line(ids: Ids) -> str:
        return codec.text(opening + ids).partition("\n")[0].partition(":")[2].strip()

    def groups(prompts: Prompts, own: Sequence[Sequence]) -> list[ResponseGroup]:
        pairs = ((prompt, text) for prompt, texts in zip(prompts.ids, own, strict=True) for text in texts)
        return [label_lines(codec, prompt + codec.explanation(line(text.ids))) for prompt, text in pairs]

    asked = [(runner, groups(prompts, own)) for (runner, prompts), own in zip(requests, found, strict=True)]
    return [
        [[Explained(line(text.ids), text.stopped, next(scores)) for text in texts] for texts in own]
        for own, scores in zip(found, map(iter, score_together(asked, title)), strict=True)
    ]
