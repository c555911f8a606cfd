"""Writes the files beside it, which say what that release (commit 832f63a) did. All their data is synthetic.

Run it with the Python of an install of that commit, from a folder outside any checkout. Its imports are that
release's, and must not follow later moves. Never run it on later code: the folders would then hold nothing.
"""

import contextlib
import json
import pathlib
import re
import subprocess
import sys
import tarfile
import tempfile

import numpy as np
import safetensors.numpy
import transformers

import capo_jax
from capo_jax.data import demo

PINS = pathlib.Path(__file__).resolve().parent

SMALL = {
    "data.annotators": ["Ann1", "Ann2"],
    "data.max_items": 24,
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
LABELS = {
    "methods": ["train_mean", "soft_ce", "passport", "edo_per_annotator"],
    "data.annotators": [],
    "data.max_items": 48,
    "model.name": "bert",
    "classifier.hidden": 8,
    "classifier.learning_rate": 1e-2,
    "edo.members": 2,
    "eval.max_items": 16,
}
# The command, the config and the cells of each work directory.
WORKDIRS = {
    "run": ("run", SMALL | {"methods": ["majority", "sft", "sft_continued", "capo"]}, [{}]),
    "sweep": (
        "sweep",
        SMALL | {"data.annotators": ["Ann1"]},
        capo_jax.grid(capo_jax.axis("model.name", ["llama-nano", "gpt-neo-nano"]), capo_jax.axis("seed", [0, 1])),
    ),
    "labels": ("run", SMALL | LABELS, [{}]),
}
# Each work directory's (cell, method, annotator) whose greedy text is pinned.
GENERATED = {
    "run": [(0, "sft", "Ann1"), (0, "capo", "Ann2"), (0, "capo", "Ann1=0.7,Ann2=0.3")],
    "sweep": [(1, "capo", "Ann1"), (2, "capo", "Ann1")],
}
CONFIG_FILE = """import capo_jax

def get_config():
    config = capo_jax.default_config()
    config.update_from_flattened_dict({settings!r})
    return config

def get_sweep():
    return {cells!r}
"""


def write_bert(folder: pathlib.Path) -> None:
    """One layer of random weights, and a vocabulary of the words in `demo`'s reviews."""
    text = " ".join(demo.TASK.show(item.inputs) for item in demo.generate_items("train")).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+|\S", text)))]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    width, positions, layer = 16, 128, "encoder.layer.0"
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertConfig(vocab_size=len(words), max_position_embeddings=positions, **sizes).save_pretrained(folder)
    rng, weights = np.random.default_rng(0), {}
    for name, rows in {"word": len(words), "position": positions, "token_type": 2}.items():
        weights[f"embeddings.{name}_embeddings.weight"] = rng.normal(0, 1, (rows, width))
    attention = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
    for name in (*attention, "intermediate.dense", "output.dense"):
        weights[f"{layer}.{name}.weight"] = rng.normal(0, 0.2, (width, width))
        weights[f"{layer}.{name}.bias"] = rng.normal(0, 0.1, width)
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"] = np.ones(width), np.zeros(width)
    safetensors.numpy.save_file({k: w.astype(np.float32) for k, w in weights.items()}, folder / "model.safetensors")


def capo(*arguments: object) -> str:
    command = [sys.executable, "-m", "capo_jax", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_workdir(name: str) -> dict:
    """Returns what a test needs to run it again, and its greedy text."""
    command, settings, cells = WORKDIRS[name]
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}
    pathlib.Path(name).mkdir()
    pathlib.Path(name, f"{name}.py").write_text(CONFIG_FILE.format(settings=settings, cells=cells))
    items = "".join(f"{json.dumps(item.inputs)}\n" for item in demo.generate_items("test", 2))
    pathlib.Path(name, "items.jsonl").write_text(items)
    arguments = [command, "--config", f"{name}/{name}.py", "--workdir", f"{name}/out"]
    capo(*arguments)
    generated = []
    for cell, method, annotator in GENERATED.get(name, []):
        flags = ["--cell", str(cell), "--method", method, "--annotator", annotator]
        lines = capo("generate", f"{name}/out", "--input", f"{name}/items.jsonl", *flags).splitlines()
        generated.append({"flags": flags, "lines": [json.loads(line) for line in lines]})
    return {"arguments": arguments, "cells": len(cells), "generated": generated}


def archive(name: str) -> None:
    """Of this machine nothing stays: `@FOLDER@` stands for the folder that holds the archive's files."""
    for path in pathlib.Path(name).rglob("*"):
        if path.suffix in (".json", ".csv", ".txt"):
            text = path.read_bytes().replace(bytes(pathlib.Path.cwd()), b"@FOLDER@")
            path.write_bytes(re.sub(rb'"host": "[^"]*"', b'"host": "localhost"', text))

    def kept(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        is_report = member.name == f"{name}/out/report"  # Large, and written again from the rest.
        return None if is_report else member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(PINS / f"{name}.tar.xz", "w:xz") as file:
        file.add(name, filter=kept)


def main() -> None:
    PINS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_bert(pathlib.Path("bert"))
        pins = {"workdirs": {n: write_workdir(n) for n in WORKDIRS}}
        for name in ("bert", *WORKDIRS):
            archive(name)
    for name, content in pins.items():
        (PINS / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
