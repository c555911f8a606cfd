"""A small file of annotations and configs whose cells take a moment, driven only through the command line."""

import contextlib
import csv
import io
import json
import random
from typing import NamedTuple

from capo_jax import cli
from tests import support

TABLES = ("sweep.json", "results.csv", "scores.csv", "comparisons.csv", "matrices.csv", "receipt.json")
CONFIG = """
import capo_jax
def get_config():
    return capo_jax.load_config({lean!r}, {settings})
def get_sweep():
    return {cells}
"""


class Output(NamedTuple):
    out: str
    err: str


def capo(*arguments, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        found = cli.main(list(map(str, arguments)))
    assert found == status, err.getvalue()
    return Output(out.getvalue(), err.getvalue())


def table(workdir, name="results.csv"):
    with open(workdir / name, newline="") as file:
        return list(csv.DictReader(file))


def by_cell(workdir, name="results.csv"):
    """Each cell's rows, without its number."""
    cells = {}
    for row in table(workdir, name):
        cells.setdefault(int(row.pop("cell")), []).append({column: text for column, text in row.items() if text})
    return cells


def seeds(workdir):
    return {cell: int(rows[0]["seed"]) for cell, rows in by_cell(workdir).items()}


def pooled(workdir):
    return {row["cells"] for row in table(workdir, "comparisons.csv")}


def published(workdir):
    return {name: (workdir / name).read_bytes() for name in TABLES if (workdir / name).exists()}


def status(workdir):
    return json.loads(capo("status", workdir, "--json").out)


class Lab:
    """The seed draws half the training items, so each cell has values of its own."""

    def __init__(self, folder):
        self.folder, self.work, self.data = folder, folder / "work", folder / "data.csv"
        self.write_data()

    def write_data(self, version=0):
        rng = random.Random(version)
        with open(self.data, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["item", "text", "annotator", "label", "explanation", "split"])
            for item in range(20):
                for annotator in ("A", "B"):
                    label, word = rng.choice(["good", "bad"]), rng.choice(["soup", "bread", "view", "bill"])
                    reason = f"{annotator} says that the {word} was {label}."
                    writer.writerow([item, f"Review {item}.", annotator, label, reason, "dev" if item < 6 else "train"])

    def config(self, seeds=(0, 1), name="mine", **settings):
        own = {"data.source": str(self.data), "data.train_fraction": 0.5, "model.name": "llama-nano"}
        own |= {"methods": ["retrieval"], "wandb.mode": "disabled", **settings}
        path = self.folder / f"{name}.py"
        path.write_text(CONFIG.format(lean=support.LEAN, settings=own, cells=[{"seed": seed} for seed in seeds]))
        return path

    def sweep(self, *flags, seeds=(0, 1), work=None, status=0, **settings):
        config = self.config(seeds, **settings)
        return capo("sweep", "--config", config, "--workdir", work or self.work, *flags, status=status)

    def run(self, *flags, work=None, status=0, **settings):
        return capo("run", "--config", self.config(**settings), "--workdir", work or self.work, *flags, status=status)
