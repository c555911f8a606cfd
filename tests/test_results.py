"""The committed study belongs to the shipped config, holds no text of the data, and is what the docs quote."""

import pathlib
import re
import shutil

import matplotlib.image
import pandas as pd
import pytest

from capo_jax import cli
from capo_jax.evaluation import item_scores
from capo_jax.study.report.comparisons import compare
from capo_jax.study.run.sweeps import plan_sweep
from capo_jax.study.settings.config import read_config_file
from capo_jax.study.store.results import Results
from capo_jax.study.store.workdir import Workdir

ROOT = pathlib.Path(__file__).parents[1]
STUDY = ROOT / "results/scaling"


@pytest.mark.parametrize("name", ["scaling", "pythia_recipe", "pythia_rates", "livenli_newcomers"])
def test_the_shipped_config_has_the_committed_cells(tmp_path, name):
    shipped = plan_sweep(read_config_file(name), {}, tmp_path)
    assert [cell.id for cell in Workdir.open(ROOT / "results" / name).cells] == [cell.id for cell in shipped.cells]


@pytest.mark.parametrize("study", sorted(path.parent.name for path in ROOT.glob("results/*/scores.csv")))
def test_scores_are_ids_and_numbers(study):
    scores = Results.read(Workdir.open(ROOT / "results" / study)).scores
    assert set(scores.select_dtypes(exclude="number")) == set(item_scores.KEYS)
    assert scores["item"].str.fullmatch(r"((train|dev|test)/)?\d+[a-z]?").all()


@pytest.mark.full
def test_the_docs_quote_the_primary_comparison_as_the_scores_give_it():
    found = compare(Results.read(Workdir.open(STUDY)))
    primary = found.query("method == 'capo' and baseline == 'sft_continued' and annotator == 'all'")
    rows = primary[primary.metric.isin(["attribution", "nll", "label_accuracy"])]
    page = (ROOT / "docs/results.md").read_text().replace("\N{MINUS SIGN}", "-")
    assert len(rows) >= 3
    for row in rows.itertuples():
        assert f"{row.difference:+.3f} [{row.low:+.3f}, {row.high:+.3f}]" in page


@pytest.mark.full
@pytest.mark.parametrize(
    ("heading", "names"),
    [("A recipe for Pythia", ["pythia_recipe", "pythia_rates"]), ("A crowd", ["livenli", "livenli_newcomers"])],
)
def test_a_section_quotes_its_intervals_as_the_scores_give_them(heading, names):
    studies = [Results.read(Workdir.open(ROOT / "results" / name)) for name in names]
    found = pd.concat(map(compare, studies)).query("annotator == 'all'")
    page = (ROOT / "docs/results.md").read_text().replace("\N{MINUS SIGN}", "-")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    quoted = set(re.findall(r"[-+.\d]+ \[[-+.\d]+, [-+.\d]+\]", section))
    assert quoted and quoted <= {f"{r.difference:+.3f} [{r.low:+.3f}, {r.high:+.3f}]" for r in found.itertuples()}


def test_the_docs_quote_the_rivals_intervals_as_their_table_has_them():
    table = pd.read_csv(ROOT / "results/rivals.csv", dtype=str)
    page = (ROOT / "docs/rivals.md").read_text().replace("\N{MINUS SIGN}", "-")
    quoted = set(re.findall(r"(\S+) \[([-+.\d]+), ([-+.\d]+)\]", page))
    assert quoted and quoted <= set(zip(table.estimate, table.low, table.high, strict=True))


@pytest.mark.full
def test_the_report_tabulates_the_committed_comparisons_and_draws_the_committed_figures(tmp_path):
    """Pixels depend on fonts and libraries, so the numbers are compared, in the table beside the figure."""
    study = shutil.copytree(STUDY, tmp_path / "study", ignore=shutil.ignore_patterns("report", "comparisons.csv"))
    assert cli.main(["report", str(study)]) == 0
    committed = pd.read_csv(STUDY / "comparisons.csv").query(
        "method == 'capo' and baseline in ('sft', 'sft_continued') and annotator == 'all'"
    )
    committed["comparison"] = "capo - " + committed.baseline
    both = pd.read_csv(study / "report/tables/gains.csv").merge(committed, on=["model", "comparison", "metric"])
    assert both.metric.isin(["attribution", "nll"]).sum() == 12  # For three models and two baselines.
    assert both[["estimate", "low_x", "high_x"]].to_numpy() == pytest.approx(
        both[["difference", "low_y", "high_y"]].to_numpy(), abs=1e-4
    )
    names = [path.name for path in STUDY.glob("report/figures/*.png")]
    assert "gains.png" in names
    for name in names:
        assert matplotlib.image.imread(study / "report/figures" / name)[..., :3].std() > 0.01  # Not blank.
