import numpy as np
import pandas as pd
import pytest
import scipy.stats

from capo_jax.evaluation.statistics import fits, intervals

ITEMS = [f"item{index}" for index in range(50)]
ROWS = pd.DataFrame({"item": np.repeat(ITEMS, 4), "annotator": list("ABCD") * 50, "cell": 0, "seed": 0})


def noise(rng):
    """An item's annotators move together, which an interval over single rows would miss."""
    return np.repeat(rng.normal(0, 0.2, 50), 4) + rng.normal(0, 0.1, 200)


def difference(table, metric="attribution", bootstrap=None):
    ((_, found),) = intervals.ScoreTable(table, bootstrap, [metric]).each([("a", "b")])
    return found


def test_the_interval_covers_zero_under_the_null():
    rng, bootstrap, covered = np.random.default_rng(0), intervals.Bootstrap(ITEMS), []
    for _ in range(1000):
        difficulty = np.repeat(rng.normal(0, 1, 50), 4)
        a, b = (1 / (1 + np.exp(difficulty + 4 * noise(rng))) for _ in "ab")
        covered.append(not bootstrap.mean(ROWS["item"], a - b).interval().excludes_zero)
    assert 0.92 <= np.mean(covered) <= 0.97


def with_seeds(rng, bootstrap, seed_sd, of_items=None, mean=0.0, seeds=3):
    """Items move the mean by 0.028, whatever the seed."""
    values = mean + (noise(rng) if of_items is None else of_items) + rng.normal(0, seed_sd, (seeds, 1))
    values += rng.normal(0, 0.05, (seeds, 200))
    return bootstrap.mean(np.tile(ROWS["item"], seeds), values.ravel(), np.repeat(range(seeds), 200))


@pytest.mark.parametrize("seed_sd", [0.028, 0.05, pytest.param(0.5, marks=pytest.mark.full)])
def test_three_seeds_cover_zero_where_seeds_matter_as_much_as_items(seed_sd):
    """One seed moves the mean as much as the items do, or the mean of three does, or far more."""
    rng, bootstrap = np.random.default_rng(0), intervals.Bootstrap(ITEMS)
    found = [with_seeds(rng, bootstrap, seed_sd) for _ in range(1000)]
    assert np.mean([not each.interval().excludes_zero for each in found]) >= 0.93
    assert np.mean([not each.item_interval().excludes_zero for each in found]) < 0.93
    assert all((each.p_value() < 0.05) == each.interval().excludes_zero for each in found[:200])


@pytest.mark.parametrize("seeds", [(3, 3, 3, 3), (3, 3, 1, 1)])
def test_a_slope_covers_zero_when_seeds_alone_tilt_it(seeds):
    rng, bootstrap, sizes = np.random.default_rng(0), intervals.Bootstrap(ITEMS), [1e7, 3e7, 1e8, 3e8]
    slopes = []
    for shared in (noise(rng) for _ in range(300)):
        slopes.append(fits.trend(sizes, [with_seeds(rng, bootstrap, 0.05, shared, seeds=n) for n in seeds])[1])
    assert np.mean([not slope.interval().excludes_zero for slope in slopes]) >= 0.93
    assert np.mean([not slope.item_interval().excludes_zero for slope in slopes]) < 0.5


def test_pairing_finds_a_small_shift_and_seeds_alone_give_students_interval():
    base, shifts = np.random.default_rng(0).normal(size=200), [0.01, 0.03, 0.08]
    table = pd.concat(
        ROWS.assign(method=m, cell=seed, seed=seed, nll=base + shift * (m == "a"), tokens=3)
        for m in "ab"
        for seed, shift in enumerate(shifts)
    )
    found, test = difference(table.sample(frac=1, random_state=0), "nll"), scipy.stats.ttest_1samp(shifts, 0)
    assert found.item_interval() == pytest.approx((0.04, 0.04, 0.04))
    assert found.interval()[1:] == pytest.approx(tuple(test.confidence_interval()))
    assert found.seed_sd == pytest.approx(np.std(shifts, ddof=1))
    assert found.p_value() == pytest.approx(test.pvalue, rel=0.01)


def test_all_but_the_primary_comparison_are_corrected_for_their_number():
    found = intervals.corrected([0.04, 0.01, np.nan, 0.04, 0.5], [True, False, False, False, False])
    assert found == pytest.approx([0.04, 0.03, np.nan, 0.06, 0.5], nan_ok=True)


def simulate(rng, bootstrap, means, scale=1.0):
    shared = noise(rng)  # An item is hard at every size.
    return [bootstrap.mean(ROWS["item"], mean + scale * (shared + 0.5 * noise(rng))) for mean in means]


def test_a_known_slope_is_recovered_with_honest_coverage():
    rng, bootstrap, sizes = np.random.default_rng(0), intervals.Bootstrap(ITEMS), np.array([1e8, 4e8, 2e9, 8e9])
    found = [fits.trend(sizes, simulate(rng, bootstrap, 0.05 * np.log10(sizes))) for _ in range(400)]
    assert {kind for kind, _ in found} == {"slope"}
    assert np.mean([slope.estimate for _, slope in found]) == pytest.approx(0.05, abs=0.002)
    assert 0.92 <= np.mean([slope.interval().low < 0.05 < slope.interval().high for _, slope in found]) <= 0.98


def test_few_sizes_give_less():
    points = simulate(np.random.default_rng(0), intervals.Bootstrap(ITEMS), [1, 3, 4, 5], scale=0)
    assert fits.trend([1e6], points[:1]) is None
    kind, interval = fits.trend([1e6, 1e9], points[:2])
    assert (kind, interval.estimate) == ("difference", pytest.approx(2))


@pytest.mark.parametrize("sizes", [[134_515_008, 361_821_120], [134_515_008, 361_821_120, 1_711_376_384]])
def test_equal_scores_at_every_size_are_no_trend(sizes):
    points = simulate(np.random.default_rng(0), intervals.Bootstrap(ITEMS), [0.8], scale=0.1)
    assert fits.trend(sizes, points * len(sizes))[1].interval() == (0, 0, 0)


def of_people(rng, bootstrap, counts, people_sd, mean=0.0):
    """Each person has `counts` of the 50 items. A's gain over b is partly the person's, and partly the item's."""
    people = np.repeat(range(len(counts)), counts)
    items = np.concatenate([rng.permutation(50)[:count] for count in counts])
    values = mean + rng.normal(0, people_sd, len(counts))[people] + rng.normal(0, 0.1, 50)[items]
    values_N1 = (values + rng.normal(0, 0.1, len(items)))[:, None]
    return bootstrap.means(items, values_N1, np.ones_like(values_N1), 0 * people, people).take(0)


@pytest.mark.parametrize("counts", [[50] * 4, [50, 50, 20, *[3] * 12]], ids=["four", "uneven crowd"])
def test_the_interval_over_people_covers_zero_where_people_differ(counts):
    rng, bootstrap = np.random.default_rng(0), intervals.Bootstrap(range(50))
    found = [of_people(rng, bootstrap, counts, people_sd=0.1) for _ in range(600)]
    assert 0.93 <= np.mean([not each.people_interval().excludes_zero for each in found]) <= 0.99
    assert np.mean([not each.interval().excludes_zero for each in found]) < 0.7


def test_people_alone_give_students_interval_and_one_person_gives_none():
    gains = np.array([0.1, 0.3, -0.1, 0.4])
    table = pd.concat(ROWS.assign(method=m, attribution=np.tile(gains, 50) * (m == "a")) for m in "ab")
    expected = scipy.stats.ttest_1samp(gains, 0).confidence_interval()
    assert difference(table).people_interval()[1:] == pytest.approx(tuple(expected))
    assert np.isnan(difference(table[table.annotator == "A"]).summary()["low_people"])


def test_the_detectable_difference_is_detected_four_times_in_five():
    rng, bootstrap = np.random.default_rng(0), intervals.Bootstrap(range(50))
    size = np.mean([of_people(rng, bootstrap, [50] * 4, 0).detectable() for _ in range(50)])
    found = [of_people(rng, bootstrap, [50] * 4, 0, size).interval().low > 0 for _ in range(400)]
    assert np.mean(found) == pytest.approx(0.8, abs=0.06)
