"""Folders that earlier releases wrote open whole, answer as they did, and keep their results whatever runs there."""

import json
import pathlib
import shutil
import zipfile

import pandas as pd
import pytest

import capo_jax
from capo_jax.data import demo
from tests.study.store.lab import capo, status

full = pytest.mark.full
NAMES = ["run", "sweep", "labels", "crowd", "rivals", "seeds", "adapt"]
ROW = ["cell", "method", "annotator", "split", "metric"]


def some(*quick, of=NAMES):
    return pytest.mark.parametrize("name", [name if name in quick else pytest.param(name, marks=full) for name in of])


def table(workdir, name="results.csv"):
    """As text, so that every digit counts."""
    frame = pd.read_csv(workdir / name, dtype=str, keep_default_na=False).drop(columns="format_version")
    return [{column: text for column, text in row.items() if text} for row in frame.to_dict("records")]


def tables(workdir):
    return {name: table(workdir, name) for name in ("results.csv", "scores.csv", "matrices.csv")}


def assert_generates(workdir, name, stored, *flags):
    assert stored["generated"]
    for case in stored["generated"]:
        printed = capo("generate", workdir, "--input", f"{name}/items.jsonl", *case["flags"], *flags).out.splitlines()
        for line, released in zip(map(json.loads, printed), case["lines"], strict=True):
            assert line.pop("probabilities", {}) == pytest.approx(released.get("probabilities", {}), abs=1e-4)
            assert line == {key: value for key, value in released.items() if key != "probabilities"}


@some("run", "rivals")
def test_it_opens_and_reports_with_every_figure_as_it_was(name, workdir, stored):
    released = tables(workdir)
    assert [cell["state"] for cell in status(workdir)] == ["done"] * stored["cells"]
    assert capo_jax.open_run(workdir).results.value.tolist() == [float(r["value"]) for r in released["results.csv"]]
    opened = capo_jax.open_run(workdir)
    assert len(opened.settings) == stored["cells"] and opened.curves.loss.notna().any()
    assert name == "labels" or opened.generations.human_label.all()
    capo("report", workdir)
    page = (workdir / "report/index.html").read_text()
    assert all(row["method"] in page for row in released["results.csv"])
    assert tables(workdir) == released


@some("run", "rivals", of=[name for name in NAMES if name != "labels"])
def test_it_generates_the_same_answers(name, workdir, stored):
    assert_generates(workdir, name, stored)


@some("crowd", of=["run", "crowd", "rivals", "seeds"])
def test_merged_and_cleaned_it_keeps_its_results_and_its_models(name, workdir, stored):
    released, merged = tables(workdir), pathlib.Path("merged")
    capo("merge", workdir, "--out", merged)
    capo("clean", merged, "--yes")
    assert tables(merged) == released
    assert_generates(merged, name, stored)


@some("run", of=["run", "labels", "crowd", "seeds"])
def test_a_run_there_keeps_every_earlier_result_and_model(name, workdir, stored):
    released = tables(workdir)
    said = capo(*stored["arguments"]).err
    is_run = stored["arguments"][0] == "run"  # Today's defaults give a sweep new cells, which redo nothing.
    assert ("an earlier release stored it" in said) == is_run
    capo("clean", workdir, "--yes")
    for own, rows in tables(workdir).items():
        assert rows[: len(released[own])] == released[own]
    count = stored["cells"]
    assert [cell.get("stale", False) for cell in status(workdir)] == [True] * count + [False] * count
    if stored["generated"]:
        assert_generates(workdir, name, stored, "--allow-stale")


@some("seeds", of=["run", "seeds"])
def test_it_exports_adapts_and_is_inspected(name, workdir):
    chosen = workdir, "--annotator", "Ann1", "--cell", 0
    capo("export", *chosen, "--merge", "--out", "model")
    assert pathlib.Path("model/model.safetensors").exists()
    found = json.loads(capo("inspect", *chosen, "alternatives", "--json").out)
    assert (found["annotator"], found["method"]) == ("Ann1", "capo")
    rows = [
        {"annotator": "Ann1", **item.inputs, **item.by("Ann1")[0]._asdict()} for item in demo.generate_items("x", 8)
    ]
    pd.DataFrame(rows)[["annotator", "review", "label", "explanation"]].to_csv("more.csv", index=False)
    assert "held-out NLL" in capo("adapt", *chosen, "--input", "more.csv", "--workdir", "adapted").out


@pytest.mark.parametrize("name", ["seeds"])
def test_a_write_that_a_kill_left_in_the_journal_counts(name, workdir):
    released = tables(workdir)
    for folder in "cells", "stages":
        shutil.rmtree(workdir / folder)
    with zipfile.ZipFile(workdir / "update.zip", "w") as journal:
        for path in (workdir / own for own in ("results.csv", "sweep.json")):
            journal.writestr(path.name, path.read_bytes())
            path.write_text("Half writ")
    capo("merge", workdir, "--out", workdir)
    assert tables(workdir) == released and not (workdir / "update.zip").exists()
