"""The committed study belongs to the shipped config, holds no text of the data, and is what the docs quote."""

import functools
import pathlib
import re
import shutil

import matplotlib.image
import pandas as pd
import pytest

from capo_jax import cli
from capo_jax.evaluation import item_scores
from capo_jax.report.comparisons import compare
from capo_jax.settings.config import read_config_file
from capo_jax.sweeps.sweeps import plan_sweep
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results

ROOT = pathlib.Path(__file__).parents[1]
STUDIES = ["pythia", "smollm"]


@pytest.mark.parametrize("name", [*STUDIES, "livenli_newcomers"])
def test_the_shipped_config_has_the_committed_cells(tmp_path, name):
    shipped = plan_sweep(read_config_file(name), {}, tmp_path)
    assert [cell.settings_id for cell in Workdir.open(ROOT / "results" / name).cells] == [
        cell.settings_id for cell in shipped.cells
    ]


@pytest.mark.parametrize("study", sorted(path.parent.name for path in ROOT.glob("results/*/scores.csv")))
def test_scores_are_ids_and_numbers(study):
    scores = Results.read(Workdir.open(ROOT / "results" / study)).scores
    assert set(scores.select_dtypes(exclude="number")) == set(item_scores.KEYS)
    assert scores["item"].str.fullmatch(r"((train|dev|test)/)?\d+[a-z]?").all()


@pytest.mark.parametrize("name", STUDIES)
def test_each_cell_of_the_study_is_finished_and_names_a_clean_commit(name):
    study = Workdir.open(ROOT / "results" / name)
    assert set(Results.read(study).scores.cell) == {cell.number for cell in study.cells}
    assert all(re.fullmatch("[0-9a-f]{40}", cell.commit) for cell in study.cells)


@functools.cache
def differences(name):
    found = compare(Results.read(Workdir.open(ROOT / "results" / name)))
    return found.query("annotator == 'all'").rename(columns={"difference": "estimate"})


def written(table):
    return {f"{row.estimate:+.3f} [{row.low:+.3f}, {row.high:+.3f}]" for row in table.itertuples()}


def intervals(name):
    """Its paired differences over all annotators, and any trends in its committed report."""
    fits = (ROOT / "results" / name).glob("report/tables/fits*.csv")
    return written(pd.concat([differences(name), *map(pd.read_csv, fits)]))


@pytest.mark.full
@pytest.mark.parametrize("name", STUDIES)
def test_the_docs_quote_the_primary_comparison_as_the_scores_give_it(name):
    primary = differences(name).query("method == 'capo' and baseline == 'sft_matched'")
    rows = primary[primary.metric.isin(["attribution", "energy_score", "identification"])]
    page = (ROOT / "docs/findings/results.md").read_text().replace("\N{MINUS SIGN}", "-")
    assert len(rows) >= 3
    for interval in written(rows):
        assert interval in page


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "heading", "names"),
    [
        ("README.md", "## What to expect", ["pythia"]),
        ("docs/findings/results.md", "# Results", ["pythia"]),
        ("docs/findings/results.md", "## The scaling study", STUDIES),
        ("docs/findings/results.md", "## A crowd", ["livenli", "livenli_newcomers"]),
    ],
)
def test_a_section_quotes_its_intervals_as_the_scores_give_them(path, heading, names):
    page = (ROOT / path).read_text().replace("\N{MINUS SIGN}", "-")
    section = page.split(f"{heading}\n")[1].split("\n## ")[0]
    quoted = set(re.findall(r"[-+.\d]+ \[[-+.\d]+, [-+.\d]+\]", section))
    assert quoted and quoted <= set().union(*map(intervals, names))


def test_the_docs_quote_the_rivals_intervals_as_their_table_has_them():
    table = pd.read_csv(ROOT / "results/rivals.csv", dtype=str)
    page = (ROOT / "docs/findings/rival-results.md").read_text().replace("\N{MINUS SIGN}", "-")
    quoted = set(re.findall(r"(\S+) \[([-+.\d]+), ([-+.\d]+)\]", page))
    assert quoted and quoted <= set(zip(table.estimate, table.low, table.high, strict=True))


@pytest.mark.full
@pytest.mark.parametrize("name", STUDIES)
def test_the_report_gives_the_committed_tables_and_draws_the_committed_figures(tmp_path, name):
    """Pixels depend on fonts and libraries, so the numbers are compared, in the tables beside the figures."""
    committed = ROOT / "results" / name
    study = shutil.copytree(committed, tmp_path / "study", ignore=shutil.ignore_patterns("report"))
    assert cli.main(["report", str(study)]) == 0
    tables, figures = ([*committed.glob(f"report/{pattern}")] for pattern in ("tables/*.csv", "figures/*.png"))
    assert tables and figures
    for path in tables:
        pd.testing.assert_frame_equal(pd.read_csv(study / path.relative_to(committed)), pd.read_csv(path), atol=1e-4)
    gains = pd.concat(map(pd.read_csv, study.glob("report/tables/gains*.csv")))
    compared = differences(name).assign(comparison=lambda rows: rows.method + " - " + rows.baseline)
    keys = ["model", "comparison", "metric"]
    ours, theirs = (
        table.sort_values([*keys, "estimate"])[["estimate", "low", "high"]].to_numpy()
        for table in (gains, compared.merge(gains[keys].drop_duplicates()))
    )
    assert ours == pytest.approx(theirs, abs=1e-4)
    for path in figures:
        assert matplotlib.image.imread(study / path.relative_to(committed))[..., :3].std() > 0.01  # Not blank.
