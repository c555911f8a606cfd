import numpy as np
import pandas as pd
import pytest

from capo_jax.evaluation import fits, statistics

ITEMS = [f"item{index}" for index in range(50)]
ROWS = pd.DataFrame({"item": np.repeat(ITEMS, 4), "annotator": list("ABCD") * 50, "cell": 0})


def noise(rng):
    """An item's annotators move together, which an interval over single rows would miss."""
    return np.repeat(rng.normal(0, 0.2, 50), 4) + rng.normal(0, 0.1, 200)


def test_the_interval_covers_zero_under_the_null():
    rng, bootstrap, covered = np.random.default_rng(0), statistics.Bootstrap(ITEMS), []
    for _ in range(1000):
        difficulty = np.repeat(rng.normal(0, 1, 50), 4)
        table = pd.concat(
            ROWS.assign(method=m, attribution=1 / (1 + np.exp(difficulty + 4 * noise(rng)))) for m in "ab"
        )
        rows = statistics.differences(table, "attribution", "a", "b")
        covered.append(not statistics.resample(rows, bootstrap).interval().excludes_zero)
    assert 0.92 <= np.mean(covered) <= 0.97


def test_pairing_finds_a_small_shift_and_seeds_stand_apart():
    base = np.random.default_rng(0).normal(size=200)
    shifts = {("a", 0): 0.01, ("a", 1): 0.03, ("b", 0): 0, ("b", 1): 0}
    table = pd.concat(
        ROWS.assign(method=m, cell=cell, nll=base + shift, tokens=3) for (m, cell), shift in shifts.items()
    )
    rows = statistics.differences(table.sample(frac=1, random_state=0), "nll", "a", "b")
    assert statistics.resample(rows).interval() == pytest.approx((0.02, 0.02, 0.02))
    assert statistics.seed_spread(rows, rows.cell) == pytest.approx(np.std([0.01, 0.03], ddof=1))


def simulate(rng, bootstrap, means, scale=1.0):
    shared = noise(rng)  # An item is hard at every size.
    return [bootstrap.mean(ROWS["item"], mean + scale * (shared + 0.5 * noise(rng)), np.ones(200)) for mean in means]


def test_a_known_slope_is_recovered_with_honest_coverage():
    rng, bootstrap, sizes = np.random.default_rng(0), statistics.Bootstrap(ITEMS), np.array([1e8, 4e8, 2e9, 8e9])
    found = [fits.trend(sizes, simulate(rng, bootstrap, 0.05 * np.log10(sizes))) for _ in range(400)]
    assert {kind for kind, _ in found} == {"slope"}
    assert np.mean([interval.estimate for _, interval in found]) == pytest.approx(0.05, abs=0.002)
    assert 0.92 <= np.mean([interval.low < 0.05 < interval.high for _, interval in found]) <= 0.98


def test_few_sizes_give_less():
    points = simulate(np.random.default_rng(0), statistics.Bootstrap(ITEMS), [1, 3, 4, 5], scale=0)
    assert fits.trend([1e6], points[:1]) is None
    kind, interval = fits.trend([1e6, 1e9], points[:2])
    assert (kind, interval.estimate) == ("difference", pytest.approx(2))
    assert fits.power_law([1, 2, 3, 4], points) is None


@pytest.mark.parametrize("sizes", [[134_515_008, 361_821_120], [134_515_008, 361_821_120, 1_711_376_384]])
def test_equal_scores_at_every_size_are_no_trend(sizes):
    points = simulate(np.random.default_rng(0), statistics.Bootstrap(ITEMS), [0.8], scale=0.1)
    assert fits.trend(sizes, points * len(sizes))[1] == (0, 0, 0)


def test_a_known_power_law_is_recovered():
    rng, bootstrap, sizes = np.random.default_rng(0), statistics.Bootstrap(ITEMS), np.geomspace(1e6, 1e10, 6)
    found = [fits.power_law(sizes, simulate(rng, bootstrap, 1.2 + 2 * (sizes / 1e6) ** -0.3)) for _ in range(100)]
    for name, truth in ("exponent", 0.3), ("limit", 1.2):
        assert np.mean([fit[name].estimate for fit in found]) == pytest.approx(truth, abs=0.02)
        assert np.mean([fit[name].low <= truth <= fit[name].high for fit in found]) >= 0.88
