"""What the report and the printed table refuse to claim, from simulated results."""

import math
import re

import pytest

from capo_jax import axis, cli, grid
from capo_jax.report import ablations, caveats, gains, verdicts
from capo_jax.report.comparisons import compare
from capo_jax.report.table import print_ladder
from tests.study.simulation import MATCHED, METHODS, simulate, sizes

CELL = grid(sizes("f", 1e6), [{"methods": MATCHED}])
BETTER = {("capo", "attribution"): 0.2, ("capo", "nll"): -0.1}


def verdict(findings, ladder=0, is_brief=False):
    return " ".join(verdicts.paragraphs(findings, findings.ladders[ladder], is_brief))


def printed(findings, capsys):
    print_ladder(findings, findings.ladders[0])
    return capsys.readouterr().out


def test_nll_against_the_control_is_primary_and_attribution_stands_beside_it(tmp_path, capsys):
    shifts = {("capo", "attribution"): 0.2, ("capo", "nll"): 0.1, ("sft_matched", "nll"): 0.1}
    findings = simulate(tmp_path, CELL, shifts=lambda *_: shifts)
    rows = compare(findings.results).query("primary")[["split", "method", "baseline", "metric", "difference"]]
    assert rows.to_numpy().tolist() == [["test", "capo", "sft_continued", "nll", pytest.approx(0.1, abs=1e-4)]]
    first, rest = verdict(findings).split(". ", 1)
    assert "held-out NLL is worse (+0.100" in first and first.endswith("compared with sft_continued")
    assert "By the paper's own measure, CAPO's attribution is higher (+0.200" in rest
    assert "NLL  minus sft_continued  attribution  minus sft_matched" in re.sub(
        " {2,}", "  ", printed(findings, capsys)
    )
    assert cli.main(["report", str(tmp_path), "--select", "attribution"]) == 2


def test_dev_alone_gives_no_verdict(tmp_path):
    sentence = verdict(simulate(tmp_path, grid(CELL, [{"eval.splits": ("dev",)}]), shifts=lambda *_: BETTER))
    assert "no verdict yet: only dev was scored" in sentence
    assert "better" not in sentence and "higher" not in sentence


def test_a_run_in_which_nothing_parses_is_not_a_null_result(tmp_path, capsys):
    findings = simulate(tmp_path, sizes("f", 1e6), shifts=lambda *_: {(name, "parse_rate"): -0.9 for name in METHODS})
    assert "no detectable" not in verdict(findings)
    assert "most answers of sft_continued do not parse" in verdict(findings)
    assert {row["metric"] for row in gains.gain_rows(findings, findings.ladders[0])} == {"nll"}
    assert [line.split()[-1] for line in printed(findings, capsys).splitlines() if line.startswith("1M")] == ["-"]


def test_a_control_that_mostly_does_not_parse_is_not_beaten(tmp_path):
    findings = simulate(tmp_path, sizes("f", 1e6), shifts=lambda *_: BETTER | {("sft_continued", "parse_rate"): -0.5})
    assert "sft_continued is not counted as beaten" in verdict(findings)
    assert "better" not in verdict(findings) and "higher" not in verdict(findings)
    assert "sft_continued is not counted as beaten" in verdict(findings, is_brief=True)
    assert set(compare(findings.results).query("method == 'capo' and fault != ''").baseline) == {"sft_continued"}


def test_a_method_that_does_not_parse_can_still_lose(tmp_path):
    shifts = {("capo", "parse_rate"): -0.9, ("capo", "nll"): 2}
    assert "held-out NLL is worse (+2.000" in verdict(simulate(tmp_path, CELL, shifts=lambda *_: shifts))


@pytest.mark.parametrize(
    ("matched", "is_beaten"),
    [
        ({"dev_nll": 1.2, "dev_nll_of_capo": 1.2009}, True),
        ({"dev_nll": 1.2, "dev_nll_of_capo": 1.1}, True),  # CAPO has no cost.
        ({"dev_nll": 1.2, "dev_nll_of_capo": 1.5}, False),
        ({}, False),
    ],
)
def test_a_baseline_that_missed_capos_cost_is_not_beaten(tmp_path, matched, is_beaten):
    receipt = {"methods": {"sft_matched": {"matched": {"A": {"temperature": 1.0, **matched}}}}}
    sentence = verdict(simulate(tmp_path, CELL, lambda *_: 0.2, record=lambda _: {"receipt": receipt}))
    assert ("CAPO's attribution is higher" in sentence) == is_beaten
    assert ("sft_matched did not reach the dev NLL of capo" in sentence) != is_beaten


def test_the_shrunk_baseline_has_no_cost_to_match_and_can_be_beaten(tmp_path):
    receipt = {"methods": {"sft_shrunk": {"matched": {"A": {"personal_share": 0.9, "dev_nll": 1.0}}}}}
    cells = grid(sizes("f", 1e6), [{"methods": ("sft_continued", "sft_shrunk", "capo")}])
    findings = simulate(
        tmp_path, cells, shifts=lambda *_: {("capo", "nll"): -0.2}, record=lambda _: {"receipt": receipt}
    )
    assert "Compared with sft_shrunk, its held-out NLL is better" in verdict(findings)
    assert "did not reach" not in verdict(findings)


def test_a_ladder_that_decoded_nothing_is_not_judged_by_attribution(tmp_path):
    def shifts(settings, _):
        return {} if settings["capo.max_cost"] else {(name, "attribution"): math.nan for name in settings["methods"]}

    findings = simulate(tmp_path, grid(sizes("f", 1e6), axis("capo.max_cost", [0.0, 0.05])), shifts=shifts)
    assert ["attribution" in verdict(findings, ladder) for ladder in range(len(findings.ladders))] == [False, True]


def seeds(*splits):
    return grid(sizes("f", 1e6), [{"seed": seed, "eval.splits": own} for seed, own in splits])


@pytest.mark.parametrize(
    ("splits", "shared"),
    [
        ([(0, ("dev",)), (1, ("dev", "test"))], "dev"),
        ([(0, ("dev", "test")), (1, ("test",))], "test"),
        ([(0, ("test",)), (0, ("dev", "test")), (1, ("dev", "test"))], "test"),
    ],
)
def test_seeds_are_pooled_on_the_splits_that_they_share_and_each_counts_once(tmp_path, splits, shared):
    findings = simulate(tmp_path, seeds(*splits), lambda settings, _: (0.3, 0.1)[settings["seed"]])
    row = gains.gain_rows(findings, findings.ladders[0])[0]
    assert (findings.split, row["seeds"], row["estimate"]) == (shared, 2, pytest.approx(0.2, abs=1e-4))
    table = compare(findings.results).query("annotator == 'all' and metric == 'attribution'")
    assert table[table.split == shared].iloc[0][["seeds", "difference"]].tolist() == [2, pytest.approx(row["estimate"])]
    assert set(table.split) == {"dev", "test"}


def test_an_ablations_table_and_figure_have_the_same_cells(tmp_path):
    cells = grid(seeds((0, ("dev",)), (1, ("dev", "test"))), axis("capo.beta", [0.1, 0.3]))
    findings = simulate(tmp_path, cells, lambda settings, _: settings["capo.beta"] * (1 + settings["seed"]))
    ((_, lines),) = ablations.lines(findings)
    drawn = [rung.interval("attribution", "capo").estimate for rung in lines[""].values()]
    (row,) = (
        row for row in ablations.difference_rows(findings) if (row["of"], row["metric"]) == ("capo", "attribution")
    )
    assert drawn == pytest.approx([0.65, 0.95], abs=1e-4)
    assert row["estimate"] == pytest.approx(0.3, abs=1e-4)


def test_a_winner_that_alone_was_tested_gets_its_verdict(tmp_path):
    cells = grid(seeds((0, ("dev",))), axis("capo.beta", [0.2, 0.3])) + seeds((0, ("dev", "test")))
    findings = simulate(tmp_path, cells, shifts=lambda *_: BETTER)
    assert "held-out NLL is better" in verdict(findings)
    assert "Cells 0, 1: not scored on test, and so in no table or figure." in caveats.warnings(findings)
