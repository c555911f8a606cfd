"""capo score, generate and export."""

import argparse
import json
import pathlib

from capo_jax import storage
from capo_jax.methods.backbone import Backbone, find_source
from capo_jax.settings.config import make_config
from capo_jax.use import requests
from capo_jax.use.exporting import export_model
from capo_jax.use.trained import TrainedCell


def score(args: argparse.Namespace) -> None:
    lines = dict(storage.json_lines(args.input))
    prompts = {place: requests.text_of(line.get("prompt"), place, "prompt") for place, line in lines.items()}
    responses = {place: requests.responses_of(line.get("responses"), place) for place, line in lines.items()}
    backbone = Backbone(make_config({"model.dtype": args.dtype}), find_source(args.model))
    tokenizer = backbone.make_tokenizer(text for place in lines for text in (prompts[place], *responses[place]))
    groups = [
        requests.response_group(backbone, tokenizer, requests.encode(tokenizer, prompt, True), responses[place], place)
        for place, prompt in prompts.items()
    ]
    for logprobs in backbone.runner({}).score(groups, "scoring"):
        print(json.dumps({"logprobs": logprobs}))


def generate(args: argparse.Namespace) -> None:
    trained, lines = TrainedCell(args.workdir, args.cell), dict(storage.json_lines(args.input))
    for answer in requests.generate(trained, lines, args.annotator, args.method, args.temperature, args.seed):
        print(json.dumps(answer))


def export(args: argparse.Namespace) -> None:
    out = pathlib.Path(args.out).expanduser().absolute()
    export_model(TrainedCell(args.workdir, args.cell), args.annotator, args.method, out, args.merge)
    print(out)
