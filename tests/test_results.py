"""The committed studies belong to the shipped configs, hold no text of the data, and are what the docs quote."""

import functools
import pathlib
import re
import shutil

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

from capo_jax import cli
from capo_jax.evaluation import item_scores
from capo_jax.report import laws
from capo_jax.report.comparisons import compare
from capo_jax.report.ladders import Findings
from capo_jax.settings.config import DEFAULTS, read_config_file
from capo_jax.sweeps.sweeps import plan_sweep
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results

ROOT = pathlib.Path(__file__).parents[1]
STUDIES = sorted(path.parent.name for path in ROOT.glob("results/*/sweep.json"))


@functools.cache
def results(name):
    return Results.read(Workdir.open(ROOT / "results" / name))


@pytest.mark.parametrize("name", STUDIES)
def test_the_shipped_config_has_the_committed_cells(tmp_path, name):
    committed, shipped = results(name).workdir, plan_sweep(read_config_file(name), {}, tmp_path)
    assert [cell.settings_id for cell in committed.cells] == [cell.settings_id for cell in shipped.cells]


@pytest.mark.parametrize("name", STUDIES)
def test_scores_are_ids_and_numbers(name):
    scores = results(name).scores
    assert set(scores.select_dtypes(exclude="number")) == set(item_scores.KEYS)
    assert scores["item"].str.fullmatch(r"(hom|het)_\d+|arg\d+_arg\d+|\d+[a-z]?").all()


@pytest.mark.parametrize("name", STUDIES)
def test_every_cell_finished_but_two_seeds_of_one_size(name):
    study = results(name)
    left = {cell.number for cell in study.workdir.cells} - set(study.scores.cell)
    assert left == ({12, 13, 18, 19} if name == "scale_puns" else set())


def test_all_finished_cells_name_one_clean_commit():
    (commit,) = {
        cell.commit
        for study in map(results, STUDIES)
        for cell in study.workdir.cells
        if cell.number in study.scores.cell.to_numpy()
    }
    assert re.fullmatch("[0-9a-f]{40}", commit)


@pytest.mark.parametrize(
    ("name", "dataset"), [("scale_puns", "puns"), ("pythia", "varierr"), ("scale_arguments", "arguments")]
)
def test_the_law_of_a_study_is_the_one_in_the_docs(name, dataset):
    law = next(laws.fit(Findings(results(name), dataset))).laws["sft", "nll"]
    page = (ROOT / "docs/findings/results.md").read_text()
    assert law.formula in page
    assert f"{law.backtest.relative_error:.1%}" in page


@pytest.mark.parametrize("method", ["sft_pooled", "sft", "sft_continued", "capo"])
def test_the_docs_give_the_regret_of_the_default_rate_as_the_trials_do(method):
    searches = {"scale_puns": [0, 2, 4, 6], "pythia": [0, 2, 4, 6], "scale_arguments": range(9)}  # Others repeat these.
    tables = {name: pd.read_csv(ROOT / "results" / name / "tuning.csv") for name in searches}
    trials = pd.concat(own[own.cell.isin(searches[name])].assign(study=name) for name, own in tables.items())
    trials = trials[trials.method == method].reset_index()
    regret = trials.value - trials.groupby(["study", "cell"]).value.transform("min")
    steps = (4 * np.log10(trials.setting / DEFAULTS[trials.key[0]])).round() / 2  # Factors of 3.16 from the default.
    means = " | ".join(f"{regret[steps == step].mean():.3f}" for step in (0, -1, 1))
    row = f"| {(steps == 0).sum()} | {trials.chosen[steps == 0].sum()} | {means} |"
    assert re.search(rf"\| `{method}` \| \S+ {re.escape(row)}", (ROOT / "docs/findings/results.md").read_text())


def written(table):
    """Over people, where the table has that."""
    table = table.rename(columns={"difference": "estimate", "value": "estimate"})
    bounds = ["low_people", "high_people"] if "low_people" in table else ["low", "high"]
    return {tuple(float(f"{x:.3f}") for x in row) for row in table[["estimate", *bounds]].to_numpy()}


@functools.cache
def differences(name):
    return compare(results(name)).query("annotator == 'all'")


def quoted(path):
    page = (ROOT / path).read_text().replace("\N{MINUS SIGN}", "-")
    return {tuple(map(float, own)) for own in re.findall(r"([-+.\d]+) \[([-+.\d]+), ([-+.\d]+)\]", page)}


@pytest.mark.full
@pytest.mark.parametrize("name", ["scale_puns", "pythia"])
@pytest.mark.parametrize(("baseline", "metric"), [("sft_continued", "nll"), ("sft_matched", "attribution")])
def test_the_docs_leave_out_no_size_of_a_main_comparison(name, baseline, metric):
    rows = differences(name).query("method == 'capo' and baseline == @baseline and metric == @metric")
    assert len(rows) == 4 and written(rows) <= quoted("docs/findings/results.md")


@pytest.mark.full
@pytest.mark.parametrize("path", ["README.md", "docs/findings/results.md"])
def test_the_docs_quote_intervals_as_the_scores_give_them(path):
    tables = [*map(differences, STUDIES)]
    tables += map(pd.read_csv, [*ROOT.glob("results/*/report/tables/*.csv"), *ROOT.glob("results/*/predicted-*.csv")])
    assert quoted(path) and quoted(path) <= set().union(*(written(table) for table in tables if "low" in table))


@pytest.mark.full
@pytest.mark.parametrize("name", STUDIES)
def test_the_report_gives_the_committed_tables_and_draws_the_committed_figures(tmp_path, name):
    """Pixels depend on fonts and libraries, so the numbers are compared, in the tables beside the figures."""
    committed = ROOT / "results" / name
    study = shutil.copytree(committed, tmp_path / "study", ignore=shutil.ignore_patterns("report"))
    predicts = (committed / "report/tables/predictions.csv").exists()
    assert cli.main(["report", str(study), *["--predict=12e9"] * predicts]) == 0
    tables, figures = ([*committed.glob(f"report/{pattern}")] for pattern in ("tables/*.csv", "figures/*.png"))
    assert tables and figures
    for path in tables:
        pd.testing.assert_frame_equal(pd.read_csv(study / path.relative_to(committed)), pd.read_csv(path), atol=1e-4)
    for path in study.glob("report/tables/gains.csv"):
        keys, gains = ["model", "comparison", "metric"], pd.read_csv(path)
        paired = differences(name).assign(comparison=lambda rows: rows.method + " - " + rows.baseline)
        assert written(gains) <= written(paired.merge(gains[keys].drop_duplicates()))
    for path in figures:
        assert matplotlib.image.imread(study / path.relative_to(committed))[..., :3].std() > 0.01  # Not blank.
