"""Laws, on simulated ladders whose law is known."""

import numpy as np
import pandas as pd
import pytest

from capo_jax import CapoError, fit_law
from capo_jax.evaluation.statistics.intervals import Bootstrap
from capo_jax.scaling.laws import Law, Point

PYTHIAS = (14e6, 31e6, 70e6, 160e6, 410e6)


def truth(size, examples=100, limit=1.2, exponent=0.3):
    return limit + (size / 14e6) ** -exponent * (examples / 100) ** -0.2


def ladder(rng, sizes=PYTHIAS, amounts=(100,), seeds=3, seed_sd=0.0, misfit=0.0, **law):
    """`misfit` moves all seeds of a point alike, as a size that was pretrained a little better or worse does."""
    rows = [
        (size, examples, seed, truth(size, examples, **law) * np.exp(off + rng.normal(0, seed_sd)))
        for size in sizes
        for examples, off in zip(amounts, rng.normal(0, misfit, len(amounts)), strict=True)
        for seed in range(seeds)
    ]
    return pd.DataFrame(rows, columns=["parameters", "examples", "seed", "value"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_an_exact_law_of_size_and_data_is_recovered(rng):
    law = fit_law(ladder(rng, amounts=(25, 100, 400)))
    assert law.coefficients == pytest.approx({"limit": 1.2, "size_exponent": 0.3, "data_exponent": 0.2}, abs=1e-4)
    assert law.amplitude == pytest.approx(14e6**0.3 * 100**0.2, rel=1e-3)
    assert law.predict(parameters=1e9, examples=800) == pytest.approx([truth(1e9, 800)] * 3, abs=1e-4)
    assert law.backtest.observed == pytest.approx(truth(410e6, 400))
    assert law.backtest.relative_error < 1e-4


def test_500_ladders_cover_the_truth_at_ten_times_the_largest_size(rng):
    """Limits, exponents, the numbers of sizes and seeds, and both kinds of noise vary from ladder to ladder."""
    covered, widths = [], []
    for _ in range(500):
        shape = {"limit": rng.choice([0, rng.uniform(0.5, 2.5)]), "exponent": rng.uniform(0.05, 0.6)}
        noise = {"seeds": rng.choice([1, 3]), "seed_sd": rng.uniform(0.002, 0.01), "misfit": rng.uniform(0, 0.02)}
        sizes = np.geomspace(14e6, 410e6, rng.integers(4, 8))
        law = fit_law(ladder(rng, sizes, **noise, **shape))
        found = law.predict(4.1e9)
        assert law.coefficients["limit"] >= 0 and 0 < found.low <= found.value <= found.high
        covered.append(found.low <= truth(4.1e9, **shape) <= found.high)
        widths.append((found.high - found.low) / found.value)
    assert np.mean(covered) >= 0.9
    assert np.median(widths) < 0.4


def test_a_limit_that_the_points_cannot_pin_down_gives_a_pure_power_law_whose_interval_allows_one(rng):
    frame = ladder(rng, seed_sd=0.005, misfit=0.02, exponent=0.15).drop(columns="examples")
    law, means = fit_law(frame), frame.groupby("parameters").value.mean()
    slope = np.polyfit(np.log(means.index), np.log(means), 1)[0]
    assert not law.has_limit
    assert law.coefficients == pytest.approx({"limit": 0, "size_exponent": -slope}, abs=1e-4)
    assert law.predict(1e12).value < truth(1e12, exponent=0.15) < law.predict(1e12).high


def test_the_backtest_does_not_see_the_largest_size(rng):
    frame = ladder(rng)
    frame.loc[frame.parameters == 410e6, "value"] *= 1.25
    test = fit_law(frame).backtest
    assert (test.predicted, test.observed) == pytest.approx((truth(410e6), 1.25 * truth(410e6)), rel=1e-4)
    assert test.relative_error == pytest.approx(0.2, abs=1e-3)


@pytest.mark.parametrize(("seeds", "amounts"), [(3, (100,)), (1, (25, 100, 400))])
def test_one_run_that_went_wrong_hardly_moves_the_law(rng, seeds, amounts):
    frame = ladder(rng, amounts=amounts, seeds=seeds, seed_sd=0.001)
    frame.loc[7, "value"] *= 1.5
    assert fit_law(frame).predict(4.1e9, 100).value == pytest.approx(truth(4.1e9), rel=0.02)


def test_a_loss_that_rises_has_an_exponent_of_zero():
    law = fit_law(pd.DataFrame({"parameters": PYTHIAS, "value": [2.0, 2.1, 2.2, 2.3, 2.4]}))
    assert law.coefficients == {"limit": 0, "size_exponent": 0}


def test_one_size_gives_a_law_of_data_and_predicts_for_no_other_size(rng):
    law = fit_law(ladder(rng, [14e6], (25, 50, 100, 200, 400)))
    assert law.coefficients == pytest.approx({"limit": 1.2, "data_exponent": 0.2}, abs=1e-3)
    assert law.backtest.predicted == pytest.approx(truth(14e6, 400), abs=1e-3)
    with pytest.raises(CapoError, match=r"seen only 1.4e\+07 parameters"):
        law.predict(1e9, 100)


def test_items_that_move_all_sizes_alike_widen_the_interval_though_the_fit_is_exact(rng):
    bootstrap, hardness = Bootstrap(range(50)), rng.lognormal(0, 0.3, 50)
    scores = [bootstrap.mean(range(50), truth(size) * hardness / hardness.mean()) for size in (*PYTHIAS, 4.1e9)]
    law = Law([Point(size, 100, np.array([own.estimate]), own) for size, own in zip(PYTHIAS, scores, strict=False)])
    assert law.predict(4.1e9) == pytest.approx(scores[-1].interval(), abs=1e-3)
    assert law.minus(law, 4.1e9) == pytest.approx((0, 0, 0), abs=1e-6)


def test_a_gap_keeps_its_coverage_and_loses_the_misfit_that_both_laws_share(rng):
    covered, shares = [], []
    for _ in range(100):
        shared = np.repeat(rng.normal(1, 0.015, 5), 3)
        frames = [ladder(rng, seed_sd=0.004, limit=limit) for limit in (1.3, 1.2)]
        ours, theirs = (fit_law(frame.assign(value=frame.value * shared)) for frame in frames)
        gap, alone = ours.minus(theirs, 4.1e9), ours.predict(4.1e9)
        covered.append(gap.low <= 0.1 <= gap.high)
        shares.append((gap.high - gap.low) / (alone.high - alone.low))
    assert np.mean(covered) >= 0.9
    assert np.median(shares) < 0.6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="value"), "needs a column 'value'"),
        (lambda frame: frame.assign(value=frame.value.mask(frame.index == 4)), "row 4 has value = nan"),
        (lambda frame: frame.assign(parameters="14m"), "row 0 has parameters = 14m"),
        (lambda frame: frame.head(6), "needs 3 sizes"),
        (lambda frame: frame.head(0), "needs 3 sizes"),
        (lambda frame: frame.assign(examples=frame.parameters / 1e5), "cannot tell them apart"),
        (lambda frame: pd.concat([frame, frame]), "rows of one method"),
    ],
)
def test_a_frame_that_gives_no_law_is_refused_with_the_cause(rng, change, message):
    with pytest.raises(CapoError, match=message):
        fit_law(change(ladder(rng)))
