"""Groups across cells, failures, and workers that share a graph."""

import json
import os
import pathlib
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import pandas as pd
import pytest
from etils import epath

import capo_jax
from capo_jax import axis, grid
from capo_jax.errors import CapoError
from capo_jax.steps.executor import Executor
from capo_jax.steps.leases import Lease
from capo_jax.steps.step import Step, with_needs
from capo_jax.steps.store import Store
from capo_jax.training.execution import Execution
from tests import support
from tests.study.store.lab import by_cell, capo, pooled, status

RAN = []
TALLIED = threading.Event()


class Count(Step):
    """Up to four run together. More than `room` run out of memory."""

    after: tuple = ()
    room: int = 4
    is_broken: bool = False

    def group_size(self, context):
        return 4

    @classmethod
    def run(cls, attempts, context):
        steps = [attempt.step for attempt in attempts]
        if len(steps) > steps[0].room or any(step.is_broken for step in steps):
            raise MemoryError if len(steps) > steps[0].room else CapoError("Broken.")
        RAN.append("".join(step.owner for step in steps))
        return [{} for _ in steps]


class Robbed(Step):
    def run_alone(self, attempt, context):
        if attempt.number == 1:
            Lease(attempt.home, 2).release()  # Another worker takes over, and is gone again.
        return {"by": attempt.number}


def run(folder, steps):
    RAN.clear()
    executor, graph = Executor(Store(epath.Path(folder))), dict.fromkeys(with_needs(steps), Execution())
    while executor.advance(graph):
        pass
    return executor


def test_ready_steps_run_together_and_after_what_they_need_and_only_once(tmp_path):
    first = [Count("first", owner) for owner in "abcde"]
    steps = [Count("second", owner.upper(), (step,)) for owner, step in zip("abcde", first, strict=True)]
    run(tmp_path, [*first, *steps])
    assert RAN == ["abcd", "eABC", "DE"]
    assert len(run(tmp_path, steps).done) == 10 and RAN == []


class Tally(Step):
    is_on_host = True

    def run_alone(self, attempt, context):
        if self.owner == "broken":
            raise CapoError("Broken.")
        TALLIED.set()
        return {"is_aside": threading.current_thread() is not threading.main_thread()}


class Wait(Step):
    def run_alone(self, attempt, context):
        return {"has_overlapped": TALLIED.wait(60)}


def test_the_hosts_steps_run_beside_the_devices_and_alone_when_it_has_none(tmp_path):
    first = Count("first", "a")
    broken, tally, wait = Tally("tally", "broken"), Tally("tally", "a"), Wait("wait", "")
    executor = run(tmp_path, [first, wait, broken, tally])
    assert executor.store[wait].record["has_overlapped"] and executor.store[tally].record["is_aside"]
    assert list(executor.failed) == [broken.name] and len(executor.done) == 3
    assert not run(tmp_path, [alone := Tally("tally", "b")]).store[alone].record["is_aside"]


def mappings():
    return len(pathlib.Path("/proc/self/maps").read_bytes().splitlines())


class Compile(Step):
    def run_alone(self, attempt, context):
        jax.numpy.sin(np.ones(int(self.owner))).block_until_ready()  # A program for each shape.
        return {"mappings": mappings()}


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_compiled_programs_are_freed_before_they_use_up_the_memory_mappings(tmp_path, monkeypatch):
    def growth(sizes):
        steps, before = [Compile("compile", str(size)) for size in sizes], mappings()
        store = run(tmp_path, steps).store
        return max(store[step].record["mappings"] for step in steps) - before

    growth([1])  # Starts XLA's threads.
    jax.clear_caches()
    with monkeypatch.context() as patch:
        patch.setattr("capo_jax.steps.executor._MOST_MAPPINGS", mappings() + 20)
        limited = growth(range(2, 62))
    assert limited < growth(range(62, 122)) / 2


def test_a_group_is_halved_until_it_has_room(tmp_path):
    assert not run(tmp_path, [Count("count", owner, room=2) for owner in "abcd"]).failed
    assert RAN == ["ab", "cd"]


def test_a_step_that_breaks_its_group_fails_alone(tmp_path):
    steps = [Count("count", owner, is_broken=owner == "b") for owner in "abcd"]
    executor = run(tmp_path, [*steps, Count("later", "z", (steps[1],))])
    assert list(executor.failed) == [steps[1].name] and sorted("".join(RAN)) == ["a", "c", "d"]


def test_a_worker_takes_what_another_has_left(tmp_path):
    steps, store = [Count("count", owner) for owner in "abc"], Store(epath.Path(tmp_path))
    held = Lease.take(store.folder(steps[1]))
    run(tmp_path, steps)
    assert RAN == ["ac"]
    held.release()
    run(tmp_path, steps)
    assert RAN == ["b"]


def test_a_worker_that_lost_its_lease_cannot_mark_the_step_done(tmp_path):
    record = run(tmp_path, [step := Robbed("robbed", "")]).store[step].record
    assert (record["by"], record["attempt"]) == (3, "attempt-3")


def test_a_sweep_trains_together_each_cell_ends_as_alone_and_one_that_diverges_fails_alone(
    finished_run, tiny_model, tmp_path
):
    cells = [*grid(axis("seed", [0, 1]), axis("capo.beta", [0.1, 0.5])), {"capo.learning_rate": 1e30}]
    command = "sweep", "--config", support.sweep_file(tmp_path, tiny_model("llama"), cells), "--workdir", tmp_path / "w"
    groups = re.findall(r"^\d+ +(\w.*?)  +([\d, ]+?) +(\d+)$", capo(*command, "--dry-run").out.split("groups")[1], re.M)
    assert [(what, int(count)) for what, _, count in groups[:3]] == [("sft", 4), ("reference", 4), ("capo", 10)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("capo_jax.cli.runs._conclude", lambda *_: None)
        said = capo(*command, status=1).err
    assert "capo Ann1, Ann2 (10 together)" in said
    assert [cell["state"] for cell in status(tmp_path / "w")] == ["done"] * 4 + ["failed"]
    assert "is not finite for capo Ann1" in status(tmp_path / "w")[4]["reason"]
    together, alone = (
        capo_jax.open_run(folder).results.query("cell == 0") for folder in (tmp_path / "w", finished_run[0])
    )
    assert together.value.tolist() == pytest.approx(alone.value.tolist(), rel=1e-4, abs=1e-5)


def test_cells_of_two_versions_of_the_package_are_not_pooled_until_both_are_run_again(lab, monkeypatch):
    from capo_jax.steps import code

    lab.sweep()
    reached = code.reached
    monkeypatch.setattr(code, "reached", lambda roots: reached(roots)._replace(digest="edited"))
    lab.sweep("--cell", 0)
    assert pooled(lab.work) == {"0", "1"}
    assert "Cell 0 ran later, with other code of" in status(lab.work)[1]["reason"]
    lab.sweep()
    assert pooled(lab.work) == {"0 1"} and list(by_cell(lab.work)) == [0, 1]


@pytest.mark.full
def test_two_workers_share_one_cell_and_end_as_one_does(finished_run, tmp_path):
    arguments = [*finished_run[1], "--config.batch.adapters=1", "--workdir", tmp_path]
    workers = [support.start(*arguments) for _ in range(2)]
    said = [support.finish(worker).stderr for worker in workers]
    trained = [set(re.findall(r"^((?:sft|capo) Ann\d): \d+/", own, re.M)) for own in said]
    assert all(trained) and not trained[0] & trained[1] and len(trained[0] | trained[1]) == 4
    ours, theirs = (pd.read_csv(folder / "results.csv") for folder in (tmp_path, finished_run[0]))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-4, rtol=1e-4)  # Other groups round otherwise.


SPY = """
import json, sys
from capo_jax import cli
from capo_jax.training import loop, meshes

put, seen = meshes.put_batch, []

def steps(trainer, state, batches, adapters, plain=loop.Trainer.steps):
    first, *_ = batches = list(batches)
    placed = put(first.is_target, len(first.is_target), trainer.mesh)
    seen.append([bool(shard.data.any()) for shard in placed.addressable_shards])
    return plain(trainer, state, batches, adapters)

loop.Trainer.steps = steps
assert cli.main(sys.argv[1:]) == 0
print(json.dumps(seen))
"""


@pytest.mark.full
def test_four_annotators_and_two_seeds_give_each_of_eight_devices_real_rows(tiny_model, tmp_path):
    settings = {"data.annotators": [], "batch.rows": 1, "sft.epochs": 1, "train.checkpoint_every": 99}
    config = support.sweep_file(tmp_path, tiny_model("llama"), axis("seed", [0, 1]), **settings)
    command = [sys.executable, "-c", SPY, "sweep", "--config", config, "--workdir", tmp_path / "w"]
    printed = subprocess.run(command, env=os.environ | support.simulated(8), capture_output=True, check=True)
    assert json.loads(printed.stdout.splitlines()[-1]) == [[True] * 8] * 2  # SFT, and CAPO.
