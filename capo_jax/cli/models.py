"""capo score, generate and export."""

import json
import pathlib
from typing import Annotated, Literal

from typer import Option

from capo_jax import storage
from capo_jax.cli.options import CellNumber, Items, Method, StoredWorkdir

Blend = Annotated[str, Option(help="A name, or a blend such as Ann1=0.7,Ann2=0.3.")]
AllowStale = Annotated[bool, Option("--allow-stale", help="Use a cell whose data or code have changed since it ran.")]


def score(
    model: Annotated[str, Option(help="A hub name, a folder or a size preset.")],
    source: Annotated[str, Option("--input", help='JSON lines: {"prompt": ..., "responses": [...]}')],
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
) -> None:
    """Log-probabilities of responses."""
    from capo_jax.methods.backbone import Backbone, find_source, make_tokenizer
    from capo_jax.settings.config import make_config
    from capo_jax.use import requests

    lines = dict(storage.json_lines(source))
    prompts = {place: requests.text_of(line.get("prompt"), place, "prompt") for place, line in lines.items()}
    responses = {place: requests.responses_of(line.get("responses"), place) for place, line in lines.items()}
    backbone = Backbone.of(make_config({"model.dtype": dtype}), find_source(model))
    tokenizer = make_tokenizer(backbone.source, (text for at in lines for text in (prompts[at], *responses[at])))
    groups = [
        requests.response_group(backbone, tokenizer, requests.encode(tokenizer, prompt, True), responses[place], place)
        for place, prompt in prompts.items()
    ]
    for logprobs in backbone.runner({}).score(groups, "scoring"):
        print(json.dumps({"logprobs": logprobs}))


def generate(
    workdir: StoredWorkdir,
    annotator: Blend,
    items: Items,
    method: Method = "capo",
    cell: CellNumber = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: int = 0,
    allow_stale: AllowStale = False,
) -> None:
    """Labels and explanations for new items."""
    from capo_jax.use import requests
    from capo_jax.use.trained import TrainedCell

    trained, lines = TrainedCell(workdir, cell).fresh(allow_stale), dict(storage.json_lines(items))
    for answer in requests.generate(trained, lines, annotator, method, temperature, seed):
        print(json.dumps(answer))


def export(
    workdir: StoredWorkdir,
    annotator: Blend,
    out: Annotated[str, Option(help="A new or empty folder.")],
    method: Method = "capo",
    cell: CellNumber = None,
    merge: Annotated[bool, Option("--merge", help="Write the whole model, with the adapter added in.")] = False,
    allow_stale: AllowStale = False,
) -> None:
    """A PEFT adapter, or a merged Hugging Face model."""
    from capo_jax.use.exporting import export_model
    from capo_jax.use.trained import TrainedCell

    folder = pathlib.Path(out).expanduser().absolute()
    export_model(TrainedCell(workdir, cell).fresh(allow_stale), annotator, method, folder, merge)
    print(folder)
