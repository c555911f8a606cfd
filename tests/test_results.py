"""The committed study belongs to the shipped config, holds no text of the data, and is what the docs quote."""

import pathlib
import shutil

import pytest

from capo_jax import cli
from capo_jax.evaluation import item_scores
from capo_jax.study.config import read_config_file
from capo_jax.study.results import Results
from capo_jax.study.sweeps import plan_sweep
from capo_jax.study.workdir import Workdir

ROOT = pathlib.Path(__file__).parents[1]
STUDY = ROOT / "results/scaling"


def test_the_shipped_config_has_the_committed_cells(tmp_path):
    shipped = plan_sweep(read_config_file("scaling"), {}, tmp_path)
    assert [cell.id for cell in Workdir.open(STUDY).cells] == [cell.id for cell in shipped.cells]


def test_scores_are_ids_and_numbers():
    scores = Results.read(Workdir.open(STUDY)).scores
    assert set(scores.select_dtypes(exclude="number")) == set(item_scores.KEYS)
    assert scores["item"].str.fullmatch(r"\d+[a-z]?").all()


@pytest.mark.full
def test_the_docs_quote_the_primary_comparison_as_the_scores_give_it():
    found = Results.read(Workdir.open(STUDY)).comparisons
    primary = found.query("method == 'capo' and baseline == 'sft_continued' and annotator == 'all'")
    rows = primary[primary.metric.isin(["attribution", "nll", "label_accuracy"])]
    page = (ROOT / "docs/results.md").read_text().replace("\N{MINUS SIGN}", "-")
    assert len(rows) >= 3
    for row in rows.itertuples():
        assert f"{row.difference:+.3f} [{row.low:+.3f}, {row.high:+.3f}]" in page


@pytest.mark.full
def test_the_report_rebuilds_the_committed_figures(tmp_path):
    shutil.copytree(STUDY, tmp_path / "study", ignore=shutil.ignore_patterns("report"))
    assert cli.main(["report", str(tmp_path / "study")]) == 0
    committed, rebuilt = (
        {path.name: path.read_bytes() for path in folder.glob("report/figures/*.png")}
        for folder in (STUDY, tmp_path / "study")
    )
    assert "gains.png" in committed and rebuilt == committed
