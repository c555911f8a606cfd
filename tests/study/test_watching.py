"""A sweep as `capo status` shows it while it runs, and as DataFrames afterwards."""

import re
from types import SimpleNamespace

import pandas as pd
import pytest

import capo_jax
from capo_jax import storage
from capo_jax.cli import status as command
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.methods.tuning.search import Search
from capo_jax.report.details import curves_figure
from capo_jax.sweeps import meter
from capo_jax.workdir.folder import Workdir
from tests import support
from tests.study.store.lab import capo, status


def test_status_shows_a_live_workers_step_and_figures(finished_run, tmp_path):
    process = support.start(
        *finished_run[1],
        "--config.sft.epochs=300",
        "--config.train.eval_every=2",
        "--config.train.keep=last",
        "--workdir",
        tmp_path,
    )

    def has_all_figures():
        return any("dev_nll" in storage.read_json(path) for path in tmp_path.glob("lock/*/progress.json"))

    try:
        support.wait_until(has_all_figures, process, pause=0.2)
        ((worker,),), said = (cell["workers"] for cell in status(tmp_path)), capo("status", tmp_path).out
    finally:
        process.kill()
    process.communicate()
    assert worker["group"] == "sft Ann1, Ann2" and 0 < worker["step"] < worker["steps"]
    assert min(worker[name] for name in ("loss", "dev_nll", "tokens_per_second", "seconds_left")) > 0
    assert re.search(r"^\d+/\d+ +\d\.\d{3} +\d\.\d{3} +[\d,]+ +\d+:\d\d:\d\d", said, re.M)
    assert "Cells: 1 running. At least" in said
    assert "Worker" not in capo("status", tmp_path).out


def test_watching_goes_on_until_every_cell_has_ended(lab, monkeypatch):
    lab.sweep("--cell", 0)
    monkeypatch.setattr(command, "time", type("Clock", (), {"sleep": lambda _: lab.sweep()}))
    assert re.findall("Cells: .*", capo("status", lab.work, "--watch").out) == [
        "Cells: 1 done, 1 pending.",
        "Cells: 2 done.",
    ]


def test_a_part_of_a_sweep_ends_with_the_way_to_its_verdict(lab):
    assert lab.sweep("--cell", 0).out.endswith(f"For a verdict on those so far:\n\ncapo report {lab.work}\n")
    assert "The report is" in (said := lab.sweep("--cell", 1).out) and "still to run" not in said


def test_a_ladders_time_left_allows_for_its_larger_models(tmp_path, monkeypatch):
    now, names = [0.0], ["EleutherAI/pythia-90m", "EleutherAI/pythia-0.99b"]
    monkeypatch.setattr(meter, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(meter, "_share", lambda *_: 0.0)
    small, _ = cells = Workdir.plan(tmp_path, "ladder", capo_jax.axis("model.name", names)).cells
    own = meter.Meter(cells)
    own.update([SimpleNamespace(cell=small)], [], ())
    now[0] = 60
    own.update([], [small], ())
    assert (own.task.done, own.task.end - 60) == pytest.approx((1 / 11, 600))


@pytest.mark.parametrize(("seeds", "share"), [(1, 12 / 31), (3, 4 / 21)])
def test_a_search_on_one_annotator_is_mostly_the_pooled_models(seeds, share):
    """In one person's annotations: 4 for each training and prediction, and 3 · 4 + 3 · 1 for the losing trials."""
    settings = {"methods": ("sft_pooled", "sft"), "tune.keys": ("sft.learning_rate",), "tune.annotators": ("Ann1",)}
    experiment = Experiment(Inputs(capo_jax.load_config("smoke", settings | {"eval.splits": ("test",)}), Library()))
    search = Search(experiment, SimpleNamespace(done=set()))
    search.tuned["sft_pooled"] = {}
    assert meter._share(SimpleNamespace(experiment=experiment, search=search), (), seeds) == pytest.approx(share)


def test_results_and_settings_have_a_column_for_each_swept_key(lab):
    config = capo_jax.load_config(str(lab.config()))
    returned = capo_jax.sweep(config, capo_jax.axis("data.train_fraction", [0.5, 1.0]), lab.work)
    run = capo_jax.open_run(lab.work)
    pd.testing.assert_frame_equal(run.results, returned)
    for frame in run.results, run.settings, run.generations:
        assert dict(zip(frame.cell, frame["data.train_fraction"], strict=True)) == {0: 0.5, 1: 1.0}
    assert set(capo_jax.open_run(lab.work, cell=1).generations.cell) == {1}
    assert run.curves.empty and run.tuning.empty and run.laws.empty


def test_curves_and_generations_are_those_that_the_steps_stored(finished_run):
    workdir, run = finished_run[0], capo_jax.open_run(finished_run[0])
    record = Workdir.open(workdir).cell(0).record()
    points = storage.read_records(workdir / record["models"]["capo"]["Ann2"]["curve"])
    own = run.curves.query("method == 'capo' and annotator == 'Ann2'")
    assert own.loss.tolist() == [point["loss"] for point in points if "loss" in point]
    assert own.dev_nll.iloc[-1] == points[-1]["dev_nll"]

    texts = run.generations
    assert len(texts) == 2 * 2 * 6 * 3  # Methods, annotators, items, and the greedy text with two samples.
    assert texts.inputs.str.startswith("review: ").all() and (texts.parsed == texts.label.notna()).all()
    stated = run.results.query("method == 'capo' and annotator == 'all' and metric == 'parse_rate'").value.item()
    assert texts.query("method == 'capo'").parsed.mean() == pytest.approx(stated, abs=1e-5)

    figure = curves_figure(run.curves)
    assert [axes.get_title() for axes in figure.axes] == ["loss", "dev NLL", "reward margin", "gradient norm"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Ann1", "Ann2"]


def test_dir_lists_the_whole_api():
    assert {"open_run", "fit_law", *capo_jax.__all__} < set(dir(capo_jax))
