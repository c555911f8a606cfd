"""Writes the files beside it, which say what commit 2133d9e stored. All their data is synthetic.

Run it in an empty folder, with the Python of an install of that commit, and that commit's checkout on PYTHONPATH.
Its arguments choose folders. Never run it on later code: the folders would then hold nothing.
`rivals` needs the `bert` of `../0.1.0` unpacked beside it.
"""

import json
import pathlib
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile

import capo_jax
from capo_jax.data import demo
from tests.study import crowd

HERE = pathlib.Path(__file__).resolve().parent

SMALL = {
    "data.max_prompt_tokens": 64,
    "data.max_response_tokens": 32,
    "model.name": "llama-nano",
    "lora.rank": 2,
    "batch.row_length": 192,
    "sft.epochs": 6,
    "sft.learning_rate": 1e-2,
    "capo.learning_rate": 3e-3,
    "train.checkpoint_every": 1000,
    "eval.max_items": 6,
    "eval.samples": 2,
    "wandb.mode": "disabled",
}
CROWD = {
    "methods": ("sft", "capo", "sft_shared"),
    "data.source": "crowd/crowd.jsonl",
    "lora.rank": 1,
    "sft.epochs": 3,
}
RIVALS = {
    "methods": ("passport", "edo_per_annotator", "posthoc", "prefix_bridge"),
    "data.max_items": 32,
    "encoder.name": "bert",
    "classifier.hidden": 8,
    "classifier.learning_rate": 1e-2,
    "edo.members": 2,
    "lora.rank": 1,
    "sft.epochs": 3,
}
SEEDS = {
    "methods": ("sft", "sft_continued", "capo", "sft_matched", "sft_extrapolated"),
    "data.annotators": ("Ann1", "Ann2"),
    "data.max_items": 24,
    "lora.rank": 1,
    "lora.targets": ("v_proj", "o_proj", "down_proj"),
}
# The command, the config and the cells of each work directory.
WORKDIRS = {
    "crowd": ("run", SMALL | CROWD, [{}]),
    "rivals": ("run", SMALL | RIVALS, [{}]),
    "seeds": ("sweep", SMALL | SEEDS, capo_jax.grid(capo_jax.axis("seed", [0, 1]))),
}
# Each work directory's (cell, method, annotator) whose greedy answers are recorded.
GENERATED = {
    "crowd": [(0, "sft", "P0001"), (0, "capo", "P0002"), (0, "sft_shared", "P0003")],
    "rivals": [
        (0, "passport", "Ann1"),
        (0, "edo_per_annotator", "all"),
        (0, "posthoc", "Ann2"),
        (0, "prefix_bridge", "Ann3"),
    ],
    "seeds": [(0, "capo", "Ann1"), (1, "sft_matched", "Ann2"), (1, "sft_extrapolated", "Ann1")],
    "adapt": [(0, "adapted", "Kim"), (0, "unadapted", "Kim")],
}
CONFIG_FILE = """import capo_jax

def get_config():
    config = capo_jax.default_config()
    config.update_from_flattened_dict({settings!r})
    return config

def get_sweep():
    return {cells!r}
"""


def capo(*arguments: object) -> str:
    command = [sys.executable, "-P", "-m", "capo_jax", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_lines(path: str, records: list[dict]) -> None:
    pathlib.Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def write_inputs(name: str) -> list[str]:
    """Returns the arguments that make the work directory from them."""
    pathlib.Path(name).mkdir(exist_ok=True)
    write_lines(f"{name}/items.jsonl", [item.inputs for item in demo.generate_items("test", 2)])
    if name == "adapt":
        own = [(item, item.annotations[0]) for item in demo.generate_items("dev", 20)]
        rows = [{"item": i.id, "inputs": i.inputs, "label": a.label, "explanation": a.explanation} for i, a in own]
        write_lines("adapt/kim.jsonl", rows)
        return ["adapt", "crowd/out", "--annotator", "Kim", "--input", "adapt/kim.jsonl", "--workdir", "adapt/out"]
    if name == "crowd":
        crowd.write("crowd/crowd.jsonl", annotators=14, annotations=200)
    command, settings, cells = WORKDIRS[name]
    pathlib.Path(name, f"{name}.py").write_text(CONFIG_FILE.format(settings=settings, cells=cells))
    return [command, "--config", f"{name}/{name}.py", "--workdir", f"{name}/out"]


def generate(name: str, cell: int, method: str, annotator: str) -> dict:
    """On a copy, since a label model that answers adds stages to its folder."""
    flags = ["--cell", str(cell), "--method", method, "--annotator", annotator]
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(f"{name}/out", f"{scratch}/out")
        lines = capo("generate", copy, "--input", f"{name}/items.jsonl", *flags).splitlines()
    return {"flags": flags, "lines": [json.loads(line) for line in lines]}


def archive(name: str) -> None:
    """Of this machine nothing stays: `@FOLDER@` stands for the folder that holds the archive's files."""

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(name, pathlib.Path(scratch, name))
        shutil.rmtree(copy / "out/report", ignore_errors=True)  # Large, and written again from the rest.
        for path in copy.rglob("*"):
            if path.suffix in (".json", ".csv", ".txt"):
                text = path.read_bytes().replace(bytes(pathlib.Path.cwd()), b"@FOLDER@")
                path.write_bytes(re.sub(rb'"host": "[^"]*"', b'"host": "localhost"', text))
        with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as file:
            file.add(copy, name, filter=anonymous)


def main(names: list[str]) -> None:
    with tarfile.open(HERE.parent / "0.1.0/bert.tar.xz") as bert:
        bert.extractall(filter="data")
    listing = HERE / "workdirs.json"
    pins = json.loads(listing.read_text()) if listing.exists() else {}
    for name in names:
        arguments = write_inputs(name)
        capo(*arguments)
        cells = len(json.loads(capo("status", f"{name}/out", "--json")))
        generated = [generate(name, *case) for case in GENERATED[name]]
        pins[name] = {"arguments": arguments, "cells": cells, "generated": generated}
        archive(name)
        listing.write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(GENERATED))
