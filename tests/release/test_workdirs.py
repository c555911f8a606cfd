"""A run, a sweep and label models that the release wrote: they open, answer as they did, and never train again."""

import json
import pathlib
import shutil

import pandas as pd
import pytest

from capo_jax import cli
from capo_jax.workdir.stages import VERSIONS

ROW = ["cell", "dataset", "model", "method", "annotator", "seed", "split", "metric"]
SIZES = ["parameters", "non_embedding_parameters", "trainable_parameters", "training_flops"]
EVALUATION = ("predict-", "label-", "score-")
# The metrics that read sampled text, which a new version of the `predict` stage may draw in another way.
SAMPLED = r"attribution.*|style_kl.*|rouge_.*|bleu|copy_rate|words|parse_rate|stop_rate"


@pytest.fixture
def capo(capsys):
    def run(*arguments):
        assert cli.main(list(map(str, arguments))) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.fixture
def workdir(name, unpack):
    unpack("bert", name)
    return pathlib.Path(name, "out")


def results(workdir):
    return pd.read_csv(workdir / "results.csv").set_index(ROW)


def trained_files(workdir):
    stages = [stage for stage in workdir.glob("stages/*") if not stage.name.startswith(EVALUATION)]
    return {path: path.stat().st_mtime_ns for stage in stages for path in stage.glob("attempt-*/**/*")}


def assert_same_values(now, released, pins):
    """New metrics may add rows. The tolerance is for another CPU, on which the evaluators are fitted again."""
    if VERSIONS["predict"] != pins["stages"]["versions"]["predict"]:
        rows = released.index.to_frame()
        released = released[(rows.method == "human") | ~rows.metric.str.fullmatch(SAMPLED)]
    assert len(released) and released.index.difference(now.index).empty
    now = now.loc[released.index]
    assert now.value.to_dict() == pytest.approx(released.value.to_dict(), rel=1e-3, abs=1e-3, nan_ok=True)
    pd.testing.assert_frame_equal(now[SIZES], released[SIZES], check_dtype=False)


@pytest.mark.parametrize("name", ["run", pytest.param("sweep", marks=pytest.mark.full), "labels"])
def test_it_opens_and_reports(name, workdir, pins, capo):
    released = results(workdir)
    states = [cell["state"] for cell in json.loads(capo("status", workdir, "--json"))]
    assert states == ["done"] * pins["workdirs"][name]["cells"]
    capo("report", workdir)
    page = (workdir / "report/index.html").read_text()
    assert all(method in page for method in released.index.unique("method"))
    assert_same_values(results(workdir), released, pins)


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_it_generates_the_same_greedy_text(name, workdir, pins, capo):
    assert pins["workdirs"][name]["generated"]
    for case in pins["workdirs"][name]["generated"]:
        printed = capo("generate", workdir, "--input", f"{name}/items.jsonl", *case["flags"]).splitlines()
        for line, released in zip(printed, case["lines"], strict=True):
            assert json.loads(line).items() >= released.items()


@pytest.mark.parametrize("name", ["run", "sweep", "labels"])
@pytest.mark.parametrize(
    "deleted", [(), pytest.param(EVALUATION, marks=pytest.mark.full)], ids=["whole", "models only"]
)
def test_run_again_it_trains_nothing_and_has_the_same_results(name, deleted, workdir, pins, capo):
    released, trained = results(workdir), trained_files(workdir)
    (workdir / "results.csv").unlink()
    for stage in list(workdir.glob("stages/*")):
        if stage.name.startswith(deleted):
            shutil.rmtree(stage)
    capo(*pins["workdirs"][name]["arguments"])
    assert trained and trained_files(workdir) == trained
    assert_same_values(results(workdir), released, pins)
