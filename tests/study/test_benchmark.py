"""What the benchmark counts. How fast anything is, no test says."""

import json
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import capo_jax
from capo_jax import cli, load_config
from capo_jax.compute.benchmark import Benchmark
from capo_jax.data import demo
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.training.activity import Activity
from tests import support

TINY = {"model.name": "llama-nano", "data.max_items": 12, "data.annotators": "Ann1"}


@pytest.mark.full
def test_an_epoch_counts_each_pair_once_and_leaves_a_trace(tmp_path, capsys):
    assert cli.main(["bench", "--config", support.LEAN, *support.flags(TINY), "--json", "--trace", str(tmp_path)]) == 0
    found = json.loads(capsys.readouterr().out)
    items, policy = list(demo.generate_items("train", 12)), ContrastPolicy(demo.TASK)
    pairs = sum(len(policy.candidates(item, *item.by("Ann1"))) for item in items)
    assert found["pairs_per_second"] * found["seconds"] == pytest.approx(pairs)
    assert found["sft"]["targets_per_second"] * found["sft"]["seconds"] == pytest.approx(12)
    layout = found["layout"]
    assert layout["as_pairs"] > layout["one_prompt"] > layout["prefix_trees"] > layout["scored"]
    assert found["row_fill"] == layout["prefix_trees"] / layout["packed"]
    assert all(found[part]["tokens_per_second"] > 0 for part in ("reference", "decoding", "pipeline"))
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_activity_tells_compiling_from_the_host_and_the_device():
    with Activity() as activity:
        time.sleep(0.05)
        idle_until, matrix = time.time(), np.eye(1024, dtype="f")
        power = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: y @ x, x)).lower(matrix).compile()
        time.sleep(0.5)  # A look stands for the time around it, so it must not span both.
        compiled_at = time.time()
        power(matrix).block_until_ready()
    idle, running = activity.split(end=idle_until), activity.split(compiled_at)
    assert idle["host_seconds"] > 0 and (idle["compilations"], running["compilations"]) == (0, 0)
    assert running["compile_seconds"] == idle["device_seconds"] == 0
    assert activity.split(idle_until, compiled_at)["compile_seconds"] > 0 and len(activity.programs) == 1


@pytest.mark.full
def test_a_cells_clock_is_split_by_stage(capsys):
    settings = TINY | {"eval.max_items": 3, "wandb.mode": "disabled"}
    assert (
        cli.main(["bench", "--config", support.LEAN, *support.flags(settings), "--json", "--parts=cell,prediction"])
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    cell, stages = found["cell"], {stage["name"]: stage for stage in found["cell"]["stages"]}
    assert found["prediction"]["items"] == 3
    assert list(stages) == ["sft", "reference", "capo", "predict", "score"]
    assert cell["compilations"] < 12 and cell["programs"].count("jit(train_step)") == 1
    assert sum(stage["seconds"] for stage in stages.values()) < cell["seconds"]
    assert stages["sft"]["compile_seconds"] > 0 and stages["capo"]["device_seconds"] > 0


@pytest.mark.full
def test_new_numbers_compile_nothing_and_load_nothing(tiny_model, tmp_path, caplog):
    def run(changes):
        settings = TINY | {"model.name": str(tiny_model("gpt_neox")), "methods": ["capo"], "sft.epochs": 1}
        with Activity() as activity:
            capo_jax.run(
                load_config(support.LEAN, settings | {"eval.max_items": 3, "wandb.mode": "disabled"} | changes),
                tmp_path,
            )
        return activity.programs

    caplog.set_level("INFO", "capo_jax")
    assert 0 < len(run({})) < 12
    numbers = {"capo.beta": 0.7, "capo.nll_weight": 0.0, "capo.learning_rate": 2e-3, "eval.temperature": 0.6, "seed": 5}
    assert run(numbers | {"optimizer.schedule": "cosine"}) == []
    assert caplog.text.count("Loading") == 1


def test_the_step_and_its_clock_import_without_the_data_and_tracking_libraries():
    blocked = ["grain", "ml_collections", "tensorflow_datasets", "wandb"]
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import capo_jax.training.timing"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.full
def test_more_items_need_no_more_device_memory():
    few, many, *_ = Benchmark(support.experiment(load_config(support.LEAN, TINY))).scaling()
    assert (many["items"], many["step_memory_bytes"]) == (10 * few["items"], few["step_memory_bytes"])


@pytest.mark.full
def test_the_comparison_with_trl_runs(tiny_model, tmp_path):
    command = [sys.executable, "-m", "third_party.trl_benchmark", "--config=smoke", f"--model={tiny_model('llama')}"]
    subprocess.run([*command, "--items=8", "--turns=1", f"--out={tmp_path}/turns.json"], check=True)
    found = json.loads((tmp_path / "turns.json").read_text())
    assert list(found) == ["dpo", "sft", "decoding"]
    assert all(part[side][0]["rate"] > 0 for part in found.values() for side in ("ours", "theirs"))
