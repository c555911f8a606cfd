"""What the report claims, from simulated results with a known answer."""

import itertools

import numpy as np
import pytest

from capo_jax import axis, grid, seeds
from capo_jax.report import ablations, caveats, gains, verdicts
from tests.study.simulation import MATCHED, METHODS, log_size, simulate, sizes

LADDER = sizes("f", 1e6, 1e7, 1e8)
SEEDS = axis("seed", range(3))


def verdict(findings):
    return " ".join(verdicts.paragraphs(findings, findings.ladders[0]))


def attributed(findings):
    """The paper's measure, against the fairest control."""
    return next(row for row in gains.gain_rows(findings, findings.ladders[0]) if row["metric"] == "attribution")


def growing(settings, _):
    return 0.1 * (log_size(settings) - 5)


def test_a_null_result_is_called_one(tmp_path):
    sentence = verdict(simulate(tmp_path, grid(LADDER, SEEDS), lambda *_: 0))
    assert "no detectable difference in attribution" in sentence
    assert "no detectable change with size" in sentence


def test_trends_never_cross_families_or_kinds_of_tuning(tmp_path):
    cells = grid(LADDER, axis("seed", [0, 1])) + sizes("g", 1e6, 1e8) + grid(sizes("f", 1e9), [{"lora.rank": 0}])
    findings = simulate(tmp_path, cells, growing)
    fitted = [row for ladder in findings.ladders for row in gains.fit_rows(findings, ladder)]
    fitted = [row for row in fitted if (row["of"], row["metric"]) == ("capo - sft_continued", "attribution")]
    assert [(row["ladder"], row["fit"], round(row["estimate"], 4)) for row in fitted] == [
        ("f, LoRA", "slope", 0.1),
        ("g, LoRA", "difference", 0.2),
    ]
    assert all(part in verdict(findings) for part in ("higher at 3 of 3 sizes", "grows with size", "exaggeration"))
    assert attributed(findings)["seeds"] == 2


def test_one_seed_is_said_and_claims_no_trend(tmp_path):
    sentence = verdict(simulate(tmp_path, LADDER, growing))
    assert "higher at 3 of 3 sizes" in sentence and "one seed" in sentence
    assert "grows" not in sentence


def test_each_method_has_a_paragraph_that_stands_alone(tmp_path):
    cells = grid(LADDER, [{"methods": (*METHODS, "capo_nce")}])
    findings = simulate(tmp_path, cells, lambda *_: 0)
    first, second = verdicts.paragraphs(findings, findings.ladders[0])
    assert "CAPO-NCE" in second and "CAPO-NCE" not in first
    assert all(own.startswith("On ") and own.count("This is one seed") == 1 for own in (first, second))


def test_a_gain_within_the_spread_of_seeds_is_not_detectable(tmp_path):
    findings = simulate(
        tmp_path, grid(sizes("f", 1e6), SEEDS), lambda settings, _: (0.15, 0.03, -0.03)[settings["seed"]]
    )
    assert attributed(findings)["low"] < 0 < attributed(findings)["low_items"]
    assert "the difference in attribution between CAPO and sft_continued is inconclusive" in verdict(findings)


@pytest.mark.parametrize("methods", [METHODS, MATCHED], ids=["unmatched", "matched"])
def test_a_gain_that_comes_from_temperature_alone_does_not_grow_with_size(tmp_path, methods):
    def sharpened(settings, split):
        luck = seeds.generator("luck", settings["seed"], settings["model.name"]).normal(0, 0.005, 2)
        cost = growing(settings, split)
        gains = {("capo", "attribution"): cost + luck[0], ("sft_matched", "attribution"): cost + luck[1]}
        return gains | {("capo", "nll"): cost, ("sft_matched", "nll"): cost}

    sentence = verdict(simulate(tmp_path, grid(LADDER, SEEDS, [{"methods": methods}]), shifts=sharpened))
    assert "grows with size" not in sentence
    assert "held-out NLL is worse at 3 of 3 sizes" in sentence and "from sft_continued rises with size" in sentence
    if methods == MATCHED:
        assert "difference in attribution between CAPO and sft_matched" in sentence
        assert "CAPO's attribution is higher" not in sentence
        assert "Compared with sft_continued, its attribution is higher at 3 of 3 sizes" in sentence
    else:
        assert "neither a real gain nor a trend. Add sft_matched" in sentence


def test_a_gain_beyond_temperature_does_grow_and_is_better_only_if_it_beats_every_control(tmp_path):
    def shifts(settings, split):
        energy = {("capo", "energy_score"): -0.1, ("sft", "energy_score"): -0.1 * (log_size(settings) == 6)}
        return {
            ("capo", "attribution"): growing(settings, split),
            ("capo", "nll"): 0.1,
            ("sft_matched", "nll"): 0.1,
        } | energy

    sentence = verdict(simulate(tmp_path, grid(LADDER, SEEDS, [{"methods": MATCHED}]), shifts=shifts))
    assert "from sft_matched grows with size" in sentence
    assert "Against sft_matched, its energy score is better at 3 of 3 sizes" in sentence
    assert "best of its controls, its energy score is better at 2 of 3 sizes" in sentence


@pytest.mark.parametrize(("best", "on_edge"), [(0.2, False), (0.3, True)])
def test_settings_are_chosen_on_dev_and_reported_on_test(tmp_path, best, on_edge):
    def gain(settings, split):
        return {"dev": (0.1, 0.2), "test": (0.3, 0.05)}[split][settings["capo.beta"] == best]

    def shifts(settings, split):
        return {("capo", "attribution"): gain(settings, split), ("capo", "nll"): -gain(settings, split)}

    findings = simulate(tmp_path, grid(sizes("f", 1e6), axis("capo.beta", [0.1, 0.2, 0.3])), shifts=shifts)
    assert attributed(findings)["estimate"] == pytest.approx(0.05, abs=1e-4)
    assert ("f/1000000.0", "capo", f"capo.beta={best}") in findings.selector.choices
    assert any("For capo on" in text and "edge of the grid" in text for text in caveats.warnings(findings)) == on_edge


def test_a_figure_whose_aim_is_zero_selects_the_setting_nearest_to_it(tmp_path):
    cells = grid(sizes("f", 1e6), axis("capo.beta", [0.1, 0.2, 0.4]))
    findings = simulate(tmp_path, cells, lambda settings, _: settings["capo.beta"], selection="attribution_excess")
    assert attributed(findings)["estimate"] == pytest.approx(0.2, abs=1e-4)


@pytest.mark.parametrize(("select", "beta"), [("", 0.1), ("attribution", 0.1), ("energy_score", 0.2)])
def test_nll_chooses_and_never_attribution_and_the_matched_baseline_follows_capo(tmp_path, select, beta):
    def shifts(settings, _):
        own = settings["capo.beta"]
        energy = {("capo", "energy_score"): abs(own - 0.2), ("sft_matched", "energy_score"): own}
        return {("capo", "attribution"): own, ("sft_matched", "attribution"): own / 2, ("capo", "nll"): own} | energy

    cells = grid(sizes("f", 1e6), axis("capo.beta", [0.1, 0.2, 0.4]), [{"methods": MATCHED, "report.select": select}])
    findings = simulate(tmp_path, cells, shifts=shifts)
    assert attributed(findings)["estimate"] == pytest.approx(beta / 2, abs=1e-4)
    assert any("favours caricature" in text for text in caveats.warnings(findings)) == (select == "attribution")


def test_each_fold_chooses_on_its_own_dev_since_that_of_another_is_its_test(tmp_path):
    def gain(settings, split):
        # Fold 0's dev is fold 1's test, where 0.2 is lucky. Elsewhere 0.1 is a little better.
        part = (settings["data.fold"] + (split == "dev")) % 3
        return 0.01 if settings["capo.beta"] == 0.1 else 0.3 * (part == 1)

    cells = grid(sizes("f", 1e6), [{"data.folds": 3}], axis("data.fold", [0, 1, 2]), axis("capo.beta", [0.1, 0.2]))
    findings = simulate(
        tmp_path, cells, shifts=lambda *at: {("capo", "attribution"): gain(*at), ("capo", "nll"): -gain(*at)}
    )
    assert attributed(findings)["estimate"] == pytest.approx(0.02 / 3, abs=1e-4)
    assert [setting for _, method, setting in findings.selector.choices if method == "capo"] == [
        "data.fold=0 capo.beta=0.2",
        "data.fold=1 capo.beta=0.1",
        "data.fold=2 capo.beta=0.1",
    ]


def test_any_two_settings_of_an_ablation_get_a_paired_and_corrected_difference(tmp_path):
    cells = grid(sizes("f", 1e6), axis("capo.beta", [0.1, 0.3]), axis("capo.loss", ["ipo", "softmax"]))
    rows = ablations.difference_rows(simulate(tmp_path, cells, lambda settings, _: settings["capo.beta"]))
    own = [row for row in rows if (row["of"], row["metric"]) == ("capo - sft_continued", "attribution")]
    betas = [0.1, 0.1, 0.3, 0.3]
    expected = [second - first for first, second in itertools.combinations(betas, 2)]
    assert [row["estimate"] for row in own if abs(row["estimate"]) > 1e-4] == pytest.approx(
        [x for x in expected if x], abs=1e-4
    )
    assert len(own) == len(expected)
    assert (own[-2]["setting"], own[-2]["minus"]) == (
        "capo.beta=0.3 capo.loss=softmax",
        "capo.beta=0.1 capo.loss=softmax",
    )
    assert [row["p_corrected"] < 0.05 for row in own] == list(map(bool, expected))
    assert np.mean([row["p_corrected"] > row["p_value"] for row in rows]) > 0.5
