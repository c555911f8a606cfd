"""The report's account of tuning, from a made-up tuning.csv."""

import dataclasses
import math

import pandas as pd
import pytest

from capo_jax import axis, grid
from capo_jax.report import caveats, tuning
from capo_jax.report.ladders import Findings
from tests.study.simulation import simulate, sizes

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
BEST = {0: 3e-3, 2: 1e-3, 4: 1e-4}  # By the cell of each size's first seed.


def trial_rows():
    """As text, which a column that mixes numbers and names is. The highest rate diverges."""
    for cell, best in BEST.items():
        for rate in RATES:
            loss = "" if rate == RATES[-1] else str(2 - cell / 10 + math.log10(rate / best) ** 2 / 10)
            yield cell, "sft", "sft.learning_rate", str(rate), loss, str(rate == best)
        yield cell, "capo", "capo.loss", "softmax", "1.9", "True"
        yield cell, "capo", "capo.loss", "ipo", "90", "False"


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    cells = grid(sizes("f", 1e6, 1e7, 1e8), axis("seed", [0, 1]))
    results = simulate(tmp_path_factory.mktemp("tuned"), cells, lambda *_: 0.1).results
    table = pd.DataFrame(trial_rows(), columns=["cell", "method", "key", "setting", "value", "chosen"])
    return Findings(dataclasses.replace(results, tuning=table), "demo")


def test_the_figure_has_each_sizes_losses_and_the_best_value_against_size(findings):
    losses, best, _, named = tuning.figure(tuning.trials(findings.results.tuning, findings.ladders[0])).axes
    lines = {line.get_label(): line for line in losses.lines}
    assert list(lines["10M"].get_xdata()) == list(RATES[:-1])
    assert min(lines["10M"].get_ydata()) == pytest.approx(1.8)
    assert [list(line.get_xdata()) for line in losses.lines if line.get_marker() == "x"] == [[1e-2]] * 3
    assert best.lines[0].get_xydata().tolist() == [[1e6, 3e-3], [1e7, 1e-3], [1e8, 1e-4]]
    assert list(named.lines[0].get_ydata()) == ["softmax"] * 3


def test_a_winner_on_the_edge_is_marked_and_no_size_is_called_untuned(findings):
    (ladder,) = findings.ladders
    rows = list(tuning.choice_rows(tuning.trials(findings.results.tuning, ladder), ladder))
    assert [(row["model"], row["setting"]) for row in rows if row["on the edge"] == "yes"] == [
        ("f/100000000.0", "0.0001")
    ]
    assert not any("Untuned" in note for note in caveats.notes(findings))
