"""Random sequences of commands and kills."""

import itertools
import random

import pandas as pd
import pytest

import capo_jax
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.views import view
from tests.study.store.killing import was_killed
from tests.study.store.lab import by_cell, capo, published, seeds, status

SEEDS, VERSIONS = range(4), range(2)
KINDS = ["run", "sweep", "sweep", "replace", "merge", "clean", "edit"]


class Oracle:
    """Knows a cell by its values, which a folder of its own gives."""

    def __init__(self, lab):
        self.cells = {}
        for version in VERSIONS:
            lab.write_data(version)
            lab.sweep(seeds=SEEDS, work=(alone := lab.folder / f"alone-{version}"))
            self.cells |= {own: (version, seed) for seed, own in self._values(alone).items()}
        assert len(self.cells) == len(SEEDS) * len(VERSIONS)

    def shown(self, workdir):
        """By number, the (version of the data, seed) of each cell that has results. Any other values are an error."""
        if not Workdir.open_or_new(workdir).cells or not view(Workdir.open(workdir)).rows:
            return {}
        return {number: self.cells[own] for number, own in self._values(workdir).items()}

    def _values(self, workdir):
        cells = capo_jax.open_run(workdir).results.groupby("cell")
        return {number: rows.drop(columns="cell").to_csv(index=False) for number, rows in cells}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))])
def test_no_finished_result_is_lost_or_changed_without_replace(seed, lab):
    rng, oracle, version = random.Random(seed), Oracle(lab), VERSIONS[-1]
    folders, kills = [lab.folder / name for name in "ab"], 0
    displaced = {folder: set() for folder in folders}
    for kind in rng.sample(KINDS * 4, len(KINDS) * 4):
        (work, other), named = rng.sample(folders, 2), rng.sample(SEEDS, 1 if kind == "run" else 2)
        before, brought = oracle.shown(work), {(version, own) for own in named}
        command = ["sweep", "--config", lab.config(named, seed=named[0]), "--workdir", work]
        if kind == "edit":
            lab.write_data(version := 1 - version)
            continue
        if kind == "merge":
            command, brought = ["merge", other, "--out", work], set(oracle.shown(other).values())
        if kind == "clean":
            command, brought = ["clean", work, "--yes"], set(before.values())
        if not brought:
            continue
        command = {"run": ["run", *command[1:]], "replace": [*command, "--replace"]}.get(kind, command)
        was_a_run = kind == "run" and before and Workdir.open(work).is_run
        if rng.random() < 0.5:
            kills += (killed := was_killed(command, work, changes=rng.randrange(rng.choice([10, 30]))))
        else:
            killed = not capo(*command)

        after = oracle.shown(work)
        assert len(set(after.values())) == len(after)
        assert killed or brought <= set(after.values())
        if kind == "replace":
            assert set(after.values()) >= set(before.values()) & brought
            assert set(after.values()) == brought or (killed and after.items() >= before.items())
            displaced[work].clear()
        elif was_a_run:
            assert len(after) == 1
            displaced[work] |= set(before.values())
        else:
            assert after.items() >= before.items()
        if after and not killed and kind != "clean":
            assert seeds(work) == {number: own for number, (_, own) in after.items()}
            for row in capo_jax.open_run(work).comparisons.cells.unique():
                assert len({after[int(number)][0] for number in row.split()}) == 1

    assert kills
    for work in folders:
        for version, own in displaced[work]:
            lab.write_data(version)
            assert "Scoring" not in lab.run(seed=own, work=work).err


@pytest.mark.full
@pytest.mark.parametrize("half", [0, 1])
def test_a_sweep_that_is_killed_100_times_ends_as_an_unbroken_one(half, lab):
    """One that ends is compared, and begun again in a new folder. A kill can split a group, which changes rounding."""
    settings = {"methods": ["sft", "capo"], "train.checkpoint_every": 2, "sft.epochs": 2, "eval.samples": 1}
    settings |= {"data.max_prompt_tokens": 48, "data.max_response_tokens": 16, "batch.row_length": 96, "lora.rank": 2}
    lab.sweep(**settings)
    rng, kills = random.Random(half), 0
    for number in itertools.count():
        work = lab.folder / f"killed-{number}"
        command = ["sweep", "--config", lab.config(**settings), "--workdir", work]
        while kills < 50 and was_killed(command, work, rng.randrange(40), rng.choice([0, rng.uniform(0, 0.2)])):
            kills += 1
            if (work / "cells/list.json").exists():
                assert {cell["state"] for cell in status(work)} <= {"pending", "interrupted", "done"}
        capo(*command)
        assert published(work)["sweep.json"] == published(lab.work)["sweep.json"]
        for name in "results.csv", "scores.csv", "matrices.csv":
            pd.testing.assert_frame_equal(pd.read_csv(work / name), pd.read_csv(lab.work / name), atol=1e-4, rtol=1e-4)
        if kills == 50:
            break
    assert number > 0  # So the kills have reached from a sweep's start to its end.
    assert len(by_cell(work)) == 2
