"""Responses by an untrained model. A small one ignores the format that it is told, so it is not left to write it."""

from collections.abc import Sequence

import numpy as np

from capo_jax.data.encoding import Codec, Ids
from capo_jax.evaluation.predictions import Output
from capo_jax.methods.decoder.label_choice import Explained, explained
from capo_jax.training.inference import Prompts, Runner, generate_together


def outputs_in_format(
    requests: Sequence[tuple[Runner, Prompts]], shares: Sequence[Sequence[Sequence[float]]], codec: Codec, title: str
) -> list[list[list[Output]]]:
    """Each text opens with the label that the model finds likeliest, and the model writes the explanation's line.

    `shares` are the labels' probabilities, by request and prompt. If the explanation comes first, the label is the
    likeliest after it.
    """
    task = codec.task

    def output(own: Explained) -> Output:
        return Output.parse(
            task, task.response(task.labels[np.argmax(own.label_logprobs)], own.explanation), own.stopped
        )

    if task.explains_first:
        return [[list(map(output, texts)) for texts in own] for own in explained(requests, codec, title)]
    openings = [task.label_line(label) + "Explanation:" * task.needs_explanation for label in task.labels]
    chosen, opened = [], []
    for (runner, prompts), own in zip(requests, shares, strict=True):
        chosen.append([openings[np.argmax(each)] for each in own[: len(prompts.ids)]])
        ids = [prompt + codec.plain(opening) for prompt, opening in zip(prompts.ids, chosen[-1], strict=True)]
        opened.append((runner, prompts._replace(ids=ids)))

    def is_whole(ids: Ids) -> bool:
        """The model has not learnt to give EOS."""
        return task.is_whole(openings[0] + codec.text(ids))

    def parsed(opening: str, ids: Ids, stopped: bool) -> Output:
        return Output.parse(task, codec.text(codec.plain(opening) + ids), stopped)

    room = max(codec.max_response_tokens - max(len(codec.plain(opening)) for opening in openings), 1)
    return [
        [[parsed(opening, *text) for text in texts] for opening, texts in zip(*own, strict=True)]
        for own in zip(chosen, generate_together(opened, room, codec.eos, title, is_whole), strict=True)
    ]
