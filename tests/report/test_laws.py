"""The laws that the report fits, on simulated sweeps and on the committed study."""

import pandas as pd
import pytest

from capo_jax import axis, cli, grid
from tests.study.simulation import METHODS, log_size, simulate, sizes


def above_the_limit(size, examples):
    return (size / 1e6) ** -0.3 * (examples / 100) ** -0.2


def shifts(settings, _):
    rest = above_the_limit(10 ** log_size(settings), settings["data.per_annotator"] or 100)
    return {(method, "nll"): rest + 0.1 * (method == "capo") for method in METHODS}


def test_a_sweep_over_size_and_data_gives_one_law_and_predicts_the_gap(tmp_path, capsys):
    simulate(tmp_path, grid(sizes("f", 1e6, 1e7, 1e8), axis("data.per_annotator", [25, 400])), shifts=shifts)
    assert cli.main(["report", str(tmp_path), "--predict", "1e9,12e9"]) == 0
    law = pd.read_csv(tmp_path / "laws.csv").query("method == 'sft' and metric == 'nll'").squeeze()
    assert law[["limit", "size_exponent", "data_exponent"]].tolist() == pytest.approx([1, 0.3, 0.2], abs=0.002)
    found = pd.read_csv(tmp_path / "report/tables/predictions.csv").query("metric == 'nll' and parameters == 12e9")
    expected = pytest.approx([1 + above_the_limit(12e9, 400), 0.1], abs=0.002)
    assert found.set_index("of").value[["sft", "capo - sft_continued"]].tolist() == expected
    output = capsys.readouterr().out
    assert "with f, LoRA, 25 examples (225 tokens) each" in output and "At 12B, it predicts +0.100" in output


def test_a_fraction_of_the_data_is_shown_in_examples(tmp_path):
    def record(settings):
        train = {"annotations": 600 * settings["data.train_fraction"]}
        return {"receipt": {"annotators": {"coverage": {"A": 1.0, "B": 0.5}}, "splits": {"train": train}}}

    cells = grid(sizes("f", 1e6), axis("data.train_fraction", [0.25, 1.0]))
    findings = simulate(tmp_path, cells, shifts=shifts, record=record)
    assert [ladder.name for ladder in findings.ladders] == [
        "f, LoRA, 100 examples (900 tokens) each",
        "f, LoRA, 400 examples (3.6k tokens) each",
    ]


def test_a_prediction_needs_three_sizes_and_parameter_counts(tmp_path, capsys):
    simulate(tmp_path, sizes("f", 1e6, 1e7), shifts=shifts)
    assert cli.main(["report", str(tmp_path), "--predict", "1e9"]) == 2
    assert "has a loss at 3 sizes" in capsys.readouterr().err
    assert cli.main(["report", str(tmp_path), "--predict", "1,000,000"]) == 2
    assert "not a list of parameter counts" in capsys.readouterr().err


def test_points_that_follow_no_law_predict_no_figure_and_no_negative_loss(tmp_path, capsys):
    def bent(settings, _):
        return {(method, "nll"): -0.6 * (round(log_size(settings)) == 7) for method in METHODS}

    simulate(tmp_path, sizes("f", 1e6, 1e7, 1e8), shifts=bent)
    assert cli.main(["report", str(tmp_path), "--predict", "12e9"]) == 0
    output = capsys.readouterr().out
    assert "At 12B it could be off tenfold" in output and "it predicts" not in output
    assert "table of predictions has every method" in output
    assert pd.read_csv(tmp_path / "report/tables/predictions.csv").query("of == 'sft'").low.min() >= 0
