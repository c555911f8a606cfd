"""Checks and encodes what a user asks a model, from a file or from Python. `place` is for messages."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from capo_jax import storage
from capo_jax.data.boundary import Boundary
from capo_jax.data.corpus import Annotation, Item, annotators_of
from capo_jax.data.packing import Ids, ResponseGroup
from capo_jax.errors import CapoError, unknown
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.backbone import Backbone
from capo_jax.methods.inputs import Items
from capo_jax.methods.table import METHODS
from capo_jax.storage import Record
from capo_jax.use.trained import TrainedCell


def generate(
    trained: TrainedCell,
    lines: Mapping[str, Mapping[str, Any]],
    annotator: str,
    method: str,
    temperature: float,
    seed: int,
) -> list[Record]:
    """`lines` are by place."""
    if not (math.isfinite(temperature) and temperature >= 0):
        raise CapoError(f"The temperature must be 0 or more, not {temperature}.")
    items = [inputs_of(line, place, trained.task.input_names) for place, line in lines.items()]
    if method in trained.rivals:
        answers = _ask_rival(trained, items, annotator, method, temperature, seed)
    else:
        answers = [output._asdict() for output in trained.generate(items, annotator, method, temperature, seed)]
    return [
        {**{key: line[key] for key in ("id", "item") if key in line}, "annotator": annotator, **answer}
        for line, answer in zip(lines.values(), answers, strict=True)
    ]


def _ask_rival(
    trained: TrainedCell, items: list[dict[str, str]], annotator: str, method: str, temperature: float, seed: int
) -> list[Record]:
    """The items become one more split of the run, which the method predicts as it did the others."""
    corpus = trained.inputs.corpus
    known = [*annotators_of(item for own in corpus.splits.values() for item in own), EVERYONE]
    if annotator not in known:
        raise unknown("annotator of this run", annotator, known)
    ids, blank = [storage.digest([seed, inputs]) for inputs in items], Annotation(annotator, trained.task.labels[0], "")
    asked = {item_id: Item(item_id, inputs, (blank,)) for item_id, inputs in zip(ids, items, strict=True)}
    question = trained.inputs, trained.context, Items(asked.values()), annotator, temperature
    answers = dict(zip(asked, METHODS[method].answer(*question) if asked else (), strict=True))
    return [answers[item_id] for item_id in ids]


def inputs_of(line: Mapping[str, Any], place: str, names: list[str]) -> dict[str, str]:
    """From the line itself, or from its "inputs", as `capo data dump` writes them."""
    if not isinstance(line, Mapping):
        raise CapoError(f"{place}: an item is a dict of {', '.join(names)}, not {line!r:.40}.")
    given = line["inputs"] if isinstance(line.get("inputs"), dict) else line
    if missing := [name for name in names if name not in given]:
        raise CapoError(f'{place}: no "{missing[0]}". An item of this task has: {", ".join(names)}.')
    return {name: text_of(given[name], place, name) for name in names}


def text_of(value: object, place: str, name: str) -> str:
    if not isinstance(value, str):
        raise CapoError(f'{place}: "{name}" must hold text, not {json.dumps(value, default=repr)[:40]}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise CapoError(f'{place}: "{name}" holds half of a surrogate pair, which is not text.') from error
    return value


def responses_of(value: object, place: str) -> list[str]:
    if not isinstance(value, list | tuple):
        raise CapoError(f'{place}: "responses" must be a list of strings.')
    return [text_of(response, place, "responses") for response in value]


def encode(tokenizer: Any, text: str, special_tokens: bool = False) -> Ids:
    """With `special_tokens` a prompt, and without a response."""
    boundary = Boundary(tokenizer)
    return boundary.prompt(text) if special_tokens else boundary.response(text)


def response_group(backbone: Backbone, tokenizer: Any, prompt: Ids, texts: Sequence[str], place: str) -> ResponseGroup:
    responses = tuple(encode(tokenizer, text) for text in responses_of(texts, place))
    length, limit = len(prompt) + max(map(len, responses), default=0), backbone.policy.model.arch.max_positions
    if not prompt:
        raise CapoError(f"{place}: the prompt has no tokens, so nothing can predict a response's first.")
    if length > limit:
        raise CapoError(
            f"{place}: the prompt and a response take {length} tokens, but the model has {limit} positions."
        )
    return ResponseGroup(prompt, responses)
