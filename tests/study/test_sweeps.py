import json
import re
import shutil
import signal
import socket

import pandas as pd
import pytest
from etils import epath

from capo_jax import CapoError, axis, cli, grid, storage, zipped
from capo_jax.methods import table
from capo_jax.training.tracking import Tracker
from capo_jax.workdir.folder import Workdir
from tests import support
from tests.support import read_table

# test_rivals.py and test_adapting.py have the others.
METHODS = [
    name
    for name, method in table.METHODS.items()
    if method.answers and "encoder" not in method.needs and not re.search("adapted|shared", name)
]


def test_axes():
    sizes = zipped(axis("model.name", ["a", "b"]), axis("lora.rank", [1, 2]))
    assert [tuple(cell.values()) for cell in grid(sizes, axis("seed", [0, 1]))] == [
        ("a", 1, 0),
        ("a", 1, 1),
        ("b", 2, 0),
        ("b", 2, 1),
    ]
    with pytest.raises(CapoError, match="equally long"):
        zipped(sizes, axis("seed", [0]))
    with pytest.raises(CapoError, match=r"both set lora\.rank"):
        grid(sizes, axis("lora.rank", [3]))


@pytest.fixture(scope="module")
def swept(tmp_path_factory, tiny_model):
    """Two values of beta, with a cell between them whose model is missing. (Its config, its work directory)"""
    folder = tmp_path_factory.mktemp("sweep")
    cells = [{"capo.beta": 0.1}, {"model.name": str(folder)}, {"capo.beta": 0.5}]
    settings = {"wandb.mode": "offline", "train.checkpoint_every": 99, "methods": list(METHODS), "few_shot.examples": 2}
    config = support.sweep_file(folder, tiny_model("llama"), cells, **settings)
    assert cli.main(["sweep", "--config", config, "--workdir", str(folder / "work")]) == 1
    return config, folder / "work"


def test_a_failed_cell_stops_no_other_and_status_says_why(swept, capsys):
    assert cli.main(["status", str(swept[1]), "--json"]) == 0
    states = json.loads(capsys.readouterr().out)
    assert [cell["state"] for cell in states] == ["done", "failed", "done"]
    assert "has no config.json" in states[1]["reason"]
    page = (swept[1] / "report/index.html").read_text()
    assert "Missing: cell 1 of 3" in page
    assert "demo: ablations" in page


def test_every_method_is_scored_and_cells_share_steps(swept):
    rows = read_table(swept[1] / "results.csv")
    assert {(row["cell"], row["method"]) for row in rows if row["metric"] == "label_accuracy"} == {
        (c, m) for c in "02" for m in METHODS
    }
    kinds = [path.name.rpartition("-")[0] for path in (swept[1] / "stages").iterdir()]
    counts = {"sft": 4, "sft_continued": 2, "reference": 2, "sft_pooled": 1, "capo": 4}  # Extrapolation needs all SFTs.
    assert {kind: kinds.count(kind) for kind in counts} == counts


def test_capo_beats_its_control_on_the_planted_styles(swept):
    table = pd.read_csv(swept[1] / "comparisons.csv", dtype={"cells": str})
    own = table.query("cells == '0' and method == 'capo' and baseline == 'sft_continued' and annotator == 'all'")
    assert own.set_index("metric").low["preference_margin"] > 0


def test_the_control_starts_from_sft_with_a_fresh_optimizer_and_capos_schedule(swept):
    models = Workdir.open(swept[1]).cell(0).record()["models"]
    capo, control = (
        [p for p in storage.read_records(swept[1] / models[m]["Ann1"]["curve"]) if "loss" in p]
        for m in ("capo", "sft_continued")
    )
    assert [(p["step"], p["learning_rate"]) for p in control] == [(p["step"], p["learning_rate"]) for p in capo]
    assert control[0]["step"] == 1
    assert control[0]["loss"] == control[0]["nll"] == pytest.approx(capo[0]["nll"], rel=1e-5)


def test_a_dry_run_loads_no_weights_and_counts_what_the_run_did(swept, tiny_model, tmp_path, capsys):
    weightless = shutil.copytree(tiny_model("llama"), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    assert cli.main(["sweep", "--config", swept[0], f"--config.model.name={weightless}", "--dry-run"]) == 0
    first, second = capsys.readouterr().out.splitlines()[2:4]
    record = Workdir.open(swept[1]).cell(0).record()
    assert first.split()[-2:] == [f"{record['tokens']:,}", f"{record['flops']:.2e}"]
    assert "sft of cell 0" in second
    assert {"settings", "commit", "versions", "data", "parameters", "seconds"} < set(record)
    assert record["parameters"]["total"] > record["parameters"]["non_embedding"] > record["parameters"]["trainable"]


def test_running_again_does_only_what_is_unfinished(swept, tmp_path, capsys):
    workdir = shutil.copytree(swept[1], tmp_path / "copy", ignore=shutil.ignore_patterns("wandb"))
    assert cli.main(["sweep", "--config", swept[0], "--workdir", str(workdir), "--cell", "2"]) == 0
    assert "Loading" not in capsys.readouterr().err
    assert (workdir / "results.csv").read_text() == (swept[1] / "results.csv").read_text()
    assert not list(workdir.glob("**/wandb"))  # Neither a cell nor the report is logged twice.


def test_wandb_has_one_run_a_cell_with_the_curves_of_shared_stages(swept):
    cell = Workdir.open(swept[1]).cell(2)
    (run,) = support.wandb_runs(cell.folder)
    assert (run["group"], run["config"]["capo.beta"]) == ("mine", 0.5)
    assert run["config"]["parameters.total"] == cell.record()["parameters"]["total"]
    local = storage.read_records(swept[1] / cell.record()["models"]["sft"]["Ann2"]["curve"])
    sent = [(row["sft/Ann2/step"], row["sft/Ann2/loss"]) for row in run["history"] if "sft/Ann2/loss" in row]
    assert sent == [(point["step"], point["loss"]) for point in local if "loss" in point]
    assert run["axes"]["capo/Ann1/*"] == "capo/Ann1/step"
    rows = read_table(swept[1] / "results.csv")
    nll = next(
        r["value"] for r in rows if (r["cell"], r["method"], r["annotator"], r["metric"]) == ("2", "capo", "all", "nll")
    )
    assert run["summary"]["dev/capo/all/nll"] == pytest.approx(float(nll), rel=1e-5)
    (table,) = cell.folder.glob("wandb/offline-*/files/media/table/*.json")
    assert "human_explanation" in json.loads(table.read_text())["columns"]


def test_a_cells_summary_starts_with_its_gain_over_the_control_and_its_cost(swept):
    cell = Workdir.open(swept[1]).cell(2)
    (run,) = support.wandb_runs(cell.folder)
    curves = {key for row in run["history"] for key in row}  # W&B adds the last point of each by itself.
    summary = {key: value for key, value in run["summary"].items() if key not in curves and not key.startswith("_")}
    table = pd.read_csv(swept[1] / "comparisons.csv", dtype={"cells": str})
    own = table.query("cells == '2' and method == 'capo' and annotator == 'all'")
    (expected,) = own[own.primary][["difference", "low", "high"]].to_numpy()
    assert list(summary)[:3] == ["gain", "gain_low", "gain_high"]
    assert list(summary.values())[:3] == pytest.approx(expected, rel=1e-4)
    assert summary["gain_of"] == "capo - sft_continued, nll on dev; lower is better"
    attribution = own.set_index(["baseline", "metric"]).difference["sft_matched", "attribution"]
    assert summary["attribution_gain"] == pytest.approx(attribution, rel=1e-4)
    assert (summary["flops"], summary["device"]) == (cell.record()["flops"], "cpu")


def test_the_group_gets_the_comparisons_and_the_figures(swept):
    (run,) = support.wandb_runs(swept[1])
    assert run["group"] == "mine"
    (table,) = swept[1].glob("wandb/offline-*/files/media/table/*.json")
    sent = json.loads(table.read_text())
    assert {row[sent["columns"].index("cells")] for row in sent["data"]} == {"0", "2"}
    images = list(swept[1].glob("wandb/offline-*/files/media/images/**/*.png"))
    assert len(images) == len(list(swept[1].glob("report/figures/*.png"))) > 0


def test_a_star_in_a_name_does_not_end_the_logging(tmp_path):
    tracker = Tracker(epath.Path(tmp_path), "offline", {}, project="p", name="a*b", group="c*d")
    tracker.curve("sft/A*", "key", [{"step": 1, "loss": 2.0}])
    tracker.results({"dev/sft/A*/nll": 3.0}, [])
    tracker.close()
    (run,) = support.wandb_runs(tmp_path)
    assert (run["history"][0]["sft/A%2A/loss"], run["summary"]["dev/sft/A*/nll"]) == (2.0, 3.0)


def test_wandb_keeps_its_run_and_its_points_over_a_restart(tmp_path):
    points = [{"step": step, "loss": 1 / step} for step in range(1, 6)]
    for known in (3, 5):
        tracker = Tracker(epath.Path(tmp_path), "offline", {}, project="p")
        tracker.curve("sft/A", "key", points[:known])
        tracker.close()
        for folder in tmp_path.glob("wandb/offline-run-*"):  # Its name has the time only to the second.
            folder.rename(folder.with_name(f"offline-{known}"))
    first, second = support.wandb_runs(tmp_path)
    assert first["id"] == second["id"]
    assert [row["sft/A/step"] for row in first["history"] + second["history"]] == [1, 2, 3, 4, 5]


def test_wandb_being_down_ends_nothing(tmp_path, monkeypatch, caplog):
    import wandb

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
        wandb.teardown()
        tracker = Tracker(epath.Path(tmp_path), "online", {}, project="p")
        tracker.curve("sft/A", "key", [{"step": 1}])
        tracker.close()
        wandb.teardown()
    assert "W&B cannot be reached" in caplog.text
    assert [row["sft/A/step"] for run in support.wandb_runs(tmp_path) for row in run["history"]] == [1]


@pytest.mark.parametrize("fate", ["stalled", "killed"])
@pytest.mark.full
def test_two_workers_end_as_one_does(fate, finished_run, tiny_model, tmp_path):
    """Both cells need the SFT stage that the first worker is in when it goes silent."""
    config = support.sweep_file(tmp_path, tiny_model("llama"), axis("capo.beta", [0.1, 0.5]))
    workdir, env = tmp_path / "work", {"CAPO_LEASE_SECONDS": "10"}
    first = support.start("sweep", "--config", config, "--workdir", workdir, env=env)
    try:
        support.wait_until(support.exists(workdir, "stages/sft-*/*/step-3"), first)
        first.send_signal(signal.SIGSTOP if fate == "stalled" else signal.SIGKILL)
        second = support.start("sweep", "--config", config, "--workdir", workdir, env=env)
        support.wait_until(support.exists(workdir, "stages/sft-*/attempt-2/step-*"), second)
        first.send_signal(signal.SIGCONT)
        support.finish(second)
        output = support.finish(first, 0 if fate == "stalled" else -signal.SIGKILL)
    finally:
        first.kill()
    assert ("Another worker took over" in output.stderr) == (fate == "stalled")
    rows, near = pd.read_csv(workdir / "results.csv"), {"atol": 1e-4, "rtol": 1e-4}  # Other groups round otherwise.
    pd.testing.assert_frame_equal(rows[rows.cell == 0], pd.read_csv(finished_run[0] / "results.csv"), **near)
    if fate == "killed":
        support.capo("sweep", "--config", config, "--workdir", tmp_path / "alone")
        pd.testing.assert_frame_equal(rows, pd.read_csv(tmp_path / "alone/results.csv"), **near)
