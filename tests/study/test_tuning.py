"""`tune.keys`: the search, and the sweep around it."""

import math
import random

import pandas as pd
import pytest

import capo_jax
from capo_jax import storage
from capo_jax.errors import CapoError
from capo_jax.methods.experiment import validate
from capo_jax.methods.tuning import lattice
from capo_jax.methods.tuning.search import tuned_keys
from tests import support
from tests.study.store.killing import was_killed
from tests.study.store.lab import capo, status

RATE = "sft.learning_rate"
SMALL = {"model.name": "llama-nano", "data.max_items": 24, "data.annotators": ("Ann1",), "eval.max_items": 8}
SMALL |= {"eval.samples": 0, "wandb.mode": "disabled", "train.checkpoint_every": 500, "lora.rank": 4}


def searched(loss, start, least=0, most=100):
    losses = {}
    while points := lattice.next_points(losses, start, least, most):
        assert not losses.keys() & set(points) and len(set(points)) == len(points)
        losses |= {point: loss(point) for point in points}
    return losses


@pytest.mark.parametrize("seed", range(20))
def test_the_search_ends_at_the_bottom_of_a_bowl_with_worse_points_all_round(seed):
    rng = random.Random(seed)
    bottom = tuple(2 * rng.randint(-4, 4) for _ in range(rng.randint(1, 3)))
    losses = searched(lambda point: math.dist(point, bottom), (0,) * len(bottom))
    assert lattice.best(losses) == bottom
    for axis, place in enumerate(bottom):
        assert min(point[axis] for point in losses) < place < max(point[axis] for point in losses)


def test_the_search_moves_down_from_divergence_and_keeps_to_its_number_of_trials():
    assert lattice.best(searched(lambda point: math.inf if point[0] > -7 else abs(point[0] + 10), (0,))) == (-10,)
    assert len(searched(lambda point: -point[0], (0,), most=6)) == 6
    assert sorted(searched(lambda point: abs(point[0]), (0,), least=5)) == [(-2,), (-1,), (0,), (1,), (2,)]


def test_each_method_gets_the_keys_that_its_own_training_reads():
    config = capo_jax.load_config("smoke", {"tune.keys": (RATE, "capo.beta", "capo.epochs")})
    assert {method.name: keys for method, keys in tuned_keys(support.experiment(config)).items()} == {
        "sft_pooled": (RATE,),
        "sft": (RATE,),
        "sft_continued": ("sft_continued.learning_rate", "capo.epochs"),
        "capo": ("capo.beta", "capo.epochs"),
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tune.keys": "lora.rank"}, "Unknown value of tune.keys 'lora.rank'"),
        ({"tune.keys": "optimizer.weight_decay"}, "which is 0"),
        ({"tune.keys": RATE, "tune.metric": "attribution"}, "worst caricature"),
        ({"tune.keys": "capo.beta", "methods": "sft"}, "capo.beta, which the training of none"),
    ],
)
def test_what_cannot_be_tuned_is_refused(settings, message):
    with pytest.raises(CapoError, match=message):
        validate(config := capo_jax.load_config("smoke", settings))
        tuned_keys(support.experiment(config))


def ladder(folder, models, seeds, **settings):
    """SFT's rate starts about 30 times too low."""
    own = SMALL | {"methods": ("sft",), "tune.keys": (RATE,), RATE: 1e-3, "eval.splits": ("test",), **settings}
    cells = [{"model.name": model, "seed": seed} for model in models for seed in seeds]
    (folder / "mine.py").write_text(support.SWEEP.format(lean=support.LEAN, settings=own, cells=cells))
    return ["sweep", "--config", folder / "mine.py", "--workdir", folder / "work"]


def markers(workdir, title):
    return [storage.read_json(path) for path in workdir.glob(f"stages/{title}-*/done.json")]


FULL_LADDER = pytest.param(["llama-nano", "llama-micro", "llama-tiny"], [0, 1, 2], marks=pytest.mark.full)


@pytest.mark.parametrize(("models", "seeds"), [(["llama-nano"], [1, 2]), FULL_LADDER])
def test_a_ladder_finds_an_inner_optimum_at_each_size_and_repeats_only_the_winners(models, seeds, lab):
    said = capo(*(arguments := ladder(lab.folder, models, seeds))).err
    tuning, before = pd.read_csv(lab.work / "tuning.csv"), None
    assert list(tuning)[:6] == ["cell", "method", "key", "setting", "value", "chosen"]
    firsts = [own for cell, own in tuning.groupby("cell") if cell % len(seeds) == 0]
    for own in firsts:
        winner = own[own.chosen].squeeze()
        assert own.setting.min() < winner.setting < own.setting.max() and winner.value == own.value.min()
        assert own.setting.iloc[0] == (before or 1e-3) and winner.setting >= 1e-2
        before = winner.setting
    finished = sum((own.state == "finished").sum() for own in firsts)
    assert len(markers(lab.work, "sft")) == finished + len(models) * (len(seeds) - 1)
    assert [own["role"] for own in markers(lab.work, "predict")] == ["sft on test"] * len(models) * len(seeds)
    assert said.index("Chose for sft") < said.index("on test") and "(3 together)" in said

    capo("clean", lab.work, "--yes")
    assert len(markers(lab.work, "sft")) == len(models) * len(seeds)
    assert "Tuning" not in capo(*arguments, "--config.seed=2").err
    assert {cell["state"] for cell in status(lab.work)} == {"done"}


@pytest.mark.full
def test_trials_run_on_some_annotators_and_the_winner_serves_all(lab):
    tuned = {"tune.keys": [RATE], "tune.annotators": ["B"], "tune.max_trials": 3}
    lab.run(**{"methods": ["sft"], "eval.samples": 0, **tuned})
    rates = {name: [] for name in "AB"}
    for own in markers(lab.work, "sft"):
        rates[own["owner"]].append(own["fields"]["optimizer"]["learning_rate"])
    assert rates["A"] == pd.read_csv(lab.work / "tuning.csv").query("chosen").setting.tolist() and len(rates["B"]) > 1


@pytest.mark.full
def test_the_choice_is_the_same_whatever_the_test_items_are(lab):
    def choices():
        lab.run(**{"methods": ["sft"], "tune.keys": [RATE], "tune.max_trials": 3, "eval.samples": 0})
        return sorted(path.name for path in lab.work.glob("stages/choice-*"))

    clean = lab.data.read_text()
    lab.data.write_text(clean + "30,Review 30.,A,good,A liked it.,test\n")
    before = choices()
    lab.data.write_text(clean + "31,Review 31.,B,bad,B did not.,test\n")
    assert choices() == before and len(before) == 1


def test_the_control_has_as_many_trials_as_capo_and_one_that_diverges_just_loses(lab):
    keys = {"tune.keys": ("capo.learning_rate", "capo.beta"), "tune.max_trials": 7}
    settings = SMALL | keys | {"methods": ("sft_continued", "capo"), "tune.metric": "bits_per_byte"}
    capo_jax.run(capo_jax.load_config(support.LEAN, settings | {"sft_continued.learning_rate": 1.0}), lab.work)
    tuning = pd.read_csv(lab.work / "tuning.csv")
    assert tuning.groupby("method").trial.nunique().to_dict() == {"capo": 7, "sft_continued": 7}
    assert "diverged" in set(tuning.state) and tuning[tuning.state == "diverged"].value.isna().all()
    totals = pd.read_csv(lab.work / "results.csv").query("annotator == 'all' and metric == 'bits_per_byte'")
    chosen = tuning[tuning.chosen].groupby("method").value.first()
    assert chosen.to_dict() == pytest.approx(totals.set_index("method").value.to_dict(), abs=1e-4)


@pytest.mark.full
def test_a_hopeless_candidate_stops_early_and_a_cell_that_needs_it_still_gets_it_whole(lab):
    capo(*ladder(lab.folder, ["llama-nano"], [0], **{RATE: 3e-3, "lora.rank": 0, "sft.epochs": 8.0}))
    stopped = pd.read_csv(lab.work / "tuning.csv").query("state == 'stopped'")
    curves = [
        path for path in lab.work.glob("stages/sft-*/*/metrics.jsonl") if not (path.parents[1] / "done.json").exists()
    ]
    whole = markers(lab.work, "sft")[0]["steps"]
    assert len(stopped) and min(storage.read_records(path)[-1]["step"] for path in curves) <= math.ceil(whole / 2)
    settings = {RATE: stopped.setting.iloc[0].item(), "lora.rank": 0, "sft.epochs": 8.0, "tune.keys": ()}
    capo(*ladder(lab.folder, ["llama-nano"], [0], **settings))
    assert [cell["state"] for cell in status(lab.work)] == ["done", "done"]


@pytest.mark.full
def test_killed_at_any_point_a_search_comes_to_the_same_result(lab):
    (other := lab.folder / "other").mkdir()
    models, rng, kills = ["llama-nano", "llama-micro"], random.Random(0), 0
    capo(*ladder(lab.folder, models, [0, 1]))
    while was_killed(ladder(other, models, [0, 1]), other / "work", rng.randrange(10, 70)):
        kills += 1
    assert kills >= 5
    for name in "tuning.csv", "results.csv":
        pd.testing.assert_frame_equal(pd.read_csv(other / "work" / name), pd.read_csv(lab.work / name), atol=1e-3)
