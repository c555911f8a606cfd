"""For whom a verdict holds, when a null is inconclusive, and a report of likelihoods alone."""

import dataclasses

import pandas as pd
import pytest

from capo_jax import cli
from capo_jax.report import verdicts
from capo_jax.report.comparisons import compare
from capo_jax.report.ladders import Findings
from capo_jax.report.table import print_results
from tests.study.simulation import METHODS, log_size, simulate, sizes


def with_people(folder, gains, noise=1.0):
    """Each person's NLL under CAPO is lower by their gain."""
    results = simulate(folder, sizes("f", 1e6), lambda *_: 0).results
    scores, is_capo = results.scores, results.scores.method == "capo"
    nll = 1 + noise * (scores.nll - 1)
    people = (scores.assign(annotator=f"P{n}", nll=nll - gain * is_capo) for n, gain in enumerate(gains))
    findings = Findings(dataclasses.replace(results, scores=pd.concat(people, ignore_index=True)), "demo")
    row = compare(findings.results).query("primary").squeeze()
    return row, verdicts.paragraphs(findings, findings.ladders[0])[0].partition(" By the paper")[0]


@pytest.mark.parametrize(("gains", "is_general"), [((0.1, 0.11, 0.09, 0.1), True), ((0.4, 0, 0.05, -0.05), False)])
def test_a_gain_holds_for_people_in_general_only_if_they_agree(tmp_path, gains, is_general):
    row, sentence = with_people(tmp_path, gains)
    assert row.high < 0 and (row.high_people < 0) == is_general
    assert "held-out NLL is better (-0.100" in sentence
    assert ("That holds for people in general" if is_general else "That holds for these people") in sentence


@pytest.mark.parametrize(("noise", "is_open"), [(0.1, False), (10, True)])
def test_a_null_is_inconclusive_if_it_could_have_missed_a_difference_that_matters(tmp_path, noise, is_open):
    row, sentence = with_people(tmp_path, (0, 0), noise)
    assert (row.detectable > 0.01) == is_open
    assert ("inconclusive" in sentence, "no detectable difference" in sentence) == (is_open, not is_open)
    assert f"{row.detectable:.3f}" in sentence


def test_likelihoods_alone_give_a_table_a_verdict_and_a_law(tmp_path, capsys):
    def shifts(settings, _):
        return {(name, "nll"): 1 / log_size(settings) + 0.1 * (name == "capo") for name in METHODS}

    levels = {"nll": 1.0, "author_log_loss": 0.4, "personal_bits": 3.0}
    results = simulate(tmp_path, sizes("f", 1e6, 1e7, 1e8), shifts=shifts, levels=levels).results
    print_results(results, results.workdir.cells[0])
    assert cli.main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "author loss" in output and "held-out NLL is worse at 3 of 3 sizes" in output
    assert "attribution" not in output
    assert set(pd.read_csv(tmp_path / "laws.csv").metric) == {"nll", "author_log_loss"}
    assert "unparsable" not in (tmp_path / "report/index.html").read_text()
