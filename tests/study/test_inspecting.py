"""`capo inspect` and the fairness term, on synthetic annotators whose habits are planted."""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats

import capo_jax
from capo_jax import cli, storage
from capo_jax.data import packing
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.swaps import Swaps
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError
from capo_jax.inspection import alternatives, biases, cues, influence
from capo_jax.methods.decoder.trained import CAPO, SFT
from capo_jax.methods.inputs import Inputs, Items
from capo_jax.training.objectives import Objective
from tests import support
from tests.study import planted, retraining


def inspect(capsys, workdir, part, *more):
    capsys.readouterr()
    assert cli.main(["inspect", str(workdir), part, "--annotator", "odd", "--method", "sft", "--json", *more]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """(work directory, its settings)"""
    folder = tmp_path_factory.mktemp("biased")
    (folder / "swaps.csv").write_text("zebra, horse\n")
    settings = {
        "fairness.swaps": str(folder / "swaps.csv"),
        "source": planted.write(folder / "a.csv", planted.fears_zebras),
    }
    return planted.run(folder / "run", **settings), settings


def test_a_planted_cue_is_named_first_beside_the_annotators_own_effect(biased, capsys):
    first = inspect(capsys, biased[0], "biases")["cues"][0]
    assert (first["cue"], first["label"]) == ("zebra", "no")
    assert first["effect"] > 0.15
    assert 0 < first["human_low"] < first["association"] < first["human_high"]


def test_the_part_may_follow_the_flags():
    assert cli.parse(["inspect", "run", "--annotator", "biases", "influence"]).keywords["part"] == "influence"
    with pytest.raises(CapoError, match="unexpected extra argument"):
        cli.parse(["inspect", "run", "biases", "--annotator", "odd", "influence"])


def test_a_faithful_model_is_not_called_amplified_where_each_item_has_one_annotator():
    rng, task = np.random.default_rng(0), Task("", "{text}", ("no", "yes"))

    def model(of_zebras):
        return lambda items: np.array([[p := of_zebras if "zebra" in i["text"] else 0.2, 1 - p] for i in items])

    texts = [{"text": f"a zebra {n}" if n % 3 == 0 else f"a cow {n}"} for n in range(900)]
    given = [rng.choice(task.labels, p=p) for p in model(0.9)(texts)]
    items = [Item(str(n), texts[n], (Annotation("odd", label, ""),)) for n, label in enumerate(given)]

    def noisy(items):
        return model(0.9)(items) + rng.normal(0, 0.01, (len(items), 1)) * [1, -1]

    (cue,) = biases.find(task, items[:300], items[300:], "odd", noisy, model(0.3))["cues"]
    assert cue["association"] == pytest.approx(0.6, abs=0.01)
    assert 0.5 < cue["human_low"] < 0.6 < cue["human_high"] < 0.7


@pytest.mark.full
def test_with_none_planted_at_most_one_run_in_ten_names_any(tmp_path, capsys):
    named = {"sft": [], "capo": []}
    for seed in range(10):
        source = planted.write(tmp_path / f"{seed}.csv", seed=seed)
        workdir = planted.run(tmp_path / str(seed), source, seed=seed, methods=("sft_pooled", *named))
        for method, own in named.items():
            own.append([cue["cue"] for cue in inspect(capsys, workdir, "biases", "--method", method)["cues"]])
    print(named)
    assert all(sum(map(bool, own)) <= 1 for own in named.values())


@pytest.mark.parametrize("method", ["sft", pytest.param("capo", marks=pytest.mark.full)])
def test_the_fairness_term_halves_a_planted_swap_gap(biased, tmp_path, method):
    def figures(weight):
        is_done = method == "sft" and not weight
        settings = biased[1] | {"methods": (method,), "fairness.weight": weight}
        table = capo_jax.open_run(biased[0] if is_done else planted.run(tmp_path / str(weight), **settings)).results
        return table[(table.method == method) & (table.annotator == "odd")].set_index("metric").value

    plain, fair = figures(0), figures(1)
    print(pd.concat([plain, fair], axis=1).loc[["swap_gap", "nll", "label_accuracy"]])
    assert plain["swap_gap"] > 0.2
    assert fair["swap_gap"] < plain["swap_gap"] / 2


def test_the_fairness_term_and_the_gap_are_those_of_scores_taken_one_by_one(biased):
    run, labels = capo_jax.open_run(biased[0]), ["Label: no\n", "Label: yes\n"]
    setup = Inputs(run._trained.config.copy_and_resolve_references())
    setup.config.fairness.weight = 1.0

    def shares(item):
        return scipy.special.softmax(
            [run.score(x, labels, "odd", "sft") for x in (item.inputs, setup.swaps.twin(item.inputs))], 1
        )

    item = next(item for item in setup.held_out("dev", "odd") if "zebra" in item.inputs["text"])
    stored = pd.read_csv(biased[0] / "scores.csv", dtype={"item": str}).query("method == 'sft' and annotator == 'odd'")
    assert stored.set_index("item").swap_gap[item.id] == pytest.approx(abs(np.subtract(*shares(item))[0]), abs=1e-4)

    whole = CAPO.examples(setup, "odd")
    examples = [e for e in whole.make()[0] if e.twin and e.group.contrasts[0]][:2]
    two = dataclasses.replace(whole, voices=(whole.voices[0]._replace(items=Items(e.item for e in examples)),))
    (row,) = two.rows(run._trained.context, True, None)
    runner, rows = run._trained.runner("odd", "sft"), packing.stack([row])
    sums = jax.jit(lambda o: Objective(labels=2, fairness_weight=3.0).sums(runner.policy, runner.base, o, rows, None))(
        runner.adapter
    )
    expected = (
        sum(scipy.stats.entropy(*p) + scipy.stats.entropy(*p[::-1]) for p in (shares(e.item) for e in examples)) / 2
    )
    nll = -sum(runner.score([e.group])[0][0] / len(e.group.responses[0]) for e in examples)
    assert float(sums["loss"][0]) == pytest.approx(nll + 3 * expected, rel=1e-3)
    assert SFT.step(setup, "odd").name != SFT.step(run._trained.inputs, "odd").name


@pytest.mark.parametrize(
    "content",
    [
        "he,she\nold man,young woman\n\u732b,\u72ac",
        '\ufeff"He"\t"she"\r\n\r\n# age\r\nold  man;young woman;\r\n\u732b\uff0c\u72ac',
    ],
)
def test_terms_are_swapped_at_once_as_whole_words_with_their_capitals(tmp_path, content):
    (tmp_path / "swaps").write_bytes(content.encode())
    swaps = Swaps.read(str(tmp_path / "swaps"))
    twin = swaps.twin({"a": "He said SHE's the Old\nman, then she left.", "b": "\u9ed2\u732b\u3060", "c": "shed"})
    assert twin == {"a": "She said HE's the Young woman, then he left.", "b": "\u9ed2\u72ac\u3060", "c": "shed"}
    assert swaps.twin({"a": "The shed"}) is None


@pytest.mark.parametrize(
    ("content", "text", "twin"),
    [
        ('"Smith, John","Doe, Jane"', "Smith, John left", "Doe, Jane left"),
        ("#leave, #remain  # tags", "Vote #Leave", "Vote #remain"),
        ("US, Germany", "Give us the US", "Give us the Germany"),
        ("don, ann", "Don's? I don't", "Ann's? I don't"),
        ("I, we", "I know we", "we know I"),
        ("\u0130zmir, Ankara", "In \u0130zmir", "In Ankara"),
        ("stra\u00dfe, weg", "STRASSE", "WEG"),
    ],
)
def test_terms_are_read_as_people_write_them(tmp_path, content, text, twin):
    (tmp_path / "swaps").write_bytes(content.encode())
    assert Swaps.read(str(tmp_path / "swaps")).twin({"a": text}) == {"a": twin}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("he she", "line 1: 'he she' has nothing to swap with"),
        ("her,his\nhim,her", "line 2: 'her' is also on line 1"),
        ("", "no terms"),
        ("x1,x2", "No item of demo has a term"),
    ],
)
def test_a_doubtful_file_of_swaps_is_refused(tmp_path, content, message):
    (tmp_path / "swaps").write_text(content)
    with pytest.raises(CapoError, match=message):
        support.experiment(capo_jax.load_config(support.LEAN, {"fairness.swaps": str(tmp_path / "swaps")})).check()


def test_influence_puts_mislabelled_annotations_on_top(tmp_path, capsys):
    wrong = {index for index in range(400) if index % 50 == 2}
    source = planted.write(
        tmp_path / "a.csv", lambda _, label, i: {"yes": "no", "no": "yes"}[label] if i in wrong else label, noise=0
    )
    workdir = planted.run(tmp_path / "run", source, methods=("sft",))
    dropped = inspect(capsys, workdir, "influence")["annotations"]
    assert len({int(own["item"]) for own in dropped[:8] if own["change"] > 0} & wrong) >= 7
    doubled = inspect(capsys, workdir, "influence", "--counterfactual", "upweight", "--item", "0")
    assert doubled["responses"] == 1
    assert cli.main(["inspect", str(workdir), "biases", "--annotator", "odd", "--method", "sft"]) == 2
    assert "Add sft_pooled" in capsys.readouterr().err


def test_changes_are_those_of_refitting_a_ridge_regression():
    rng = np.random.default_rng(0)
    gradients_NP, behaviour_P = rng.normal(size=(6, 9)), rng.normal(size=9)
    damping = influence._DAMPING * np.square(gradients_NP).sum(axis=1).mean() * np.eye(9)
    for counterfactual, sign in ("drop", -1), ("upweight", 1):
        steps = [
            sign * np.linalg.solve(gradients_NP.T @ gradients_NP + sign * np.outer(g, g) + damping, g)
            for g in gradients_NP
        ]
        assert influence.changes(gradients_NP, behaviour_P, counterfactual) == pytest.approx(
            np.array(steps) @ behaviour_P
        )


@pytest.mark.full
def test_dropping_agrees_with_really_retraining(tmp_path):
    found = retraining.correlations(tmp_path, learning_rate=1e-3, seed=0)
    print(found)
    assert (found.loc[["label", "margin"], "drop"] > 0.5).all()


def alternatives_of(source):
    splits = load_corpus(source).splits
    return alternatives.find(splits["train"], splits["dev"], "odd")


def test_two_redundant_cues_are_alternatives_and_a_third_is_needed(tmp_path):
    def habit(words, label, index):
        return "no" if {"zebra", "snake"} & set(words) else "yes"

    found = alternatives_of(planted.write(tmp_path / "a.csv", habit, extras=[("zebra", "stripes"), ("snake",)]))
    assert {frozenset(c["cue"] for c in own["cues"]) for own in found["models"]} == {
        frozenset({"zebra", "snake"}),
        frozenset({"stripes", "snake"}),
    }
    assert found["needed"] == ["snake"]
    assert {cue["label"] for own in found["models"] for cue in own["cues"]} == {"no"}


@pytest.mark.parametrize("seed", range(5))
def test_labels_that_follow_none_of_many_words_have_no_model(seed):
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, 401)
    texts = (" ".join(f"w{k}" for k in rng.choice(400, 25, p=shares / shares.sum())) for _ in range(430))
    items = [Item(text, {"text": text}, (Annotation("odd", rng.choice(["a", "b"]), ""),)) for text in texts]
    found = alternatives.find(items[:380], items[380:], "odd")
    assert (found["models"], found["needed"]) == ([], [])


def test_topics_gather_words_that_occur_together():
    rng, themes = np.random.default_rng(0), [[f"{theme}{n}" for n in range(8)] for theme in "abcdef"]
    items = [{"text": " ".join(rng.choice(themes[index % 6], 3, replace=False))} for index in range(600)]
    found = cues.topics(items, cues.common_words(items))
    assert sorted(sorted(topic.words) for topic in found) == themes
    assert cues.Cue(("a1", "a2")).removed_from({"text": "A1 a10 x a2."}) == {"text": "a10 x."}
    assert cues.Cue(("can",)).removed_from({"text": "can we?\nI can't."}) == {"text": "we?\nI can't."}


@pytest.mark.full
def test_the_page_shows_all_three_and_keeps_markup_as_text(tmp_path, capsys):
    source = planted.write(
        tmp_path / "a.csv", planted.fears_zebras, extras=[("zebra",), ("<script>alert(1)</script>",)]
    )
    workdir, page = planted.run(tmp_path / "run", source), tmp_path / "page.html"
    assert cli.main(["inspect", str(workdir), "--annotator", "odd", "--method", "sft", "--out", str(page)]) == 0
    assert "Biases. 1 cue(s)" in capsys.readouterr().out
    shown = support.in_browser(page, tmp_path)
    assert all(f"<h2>{title}</h2>" in shown for title in ("Biases", "Influence", "Alternatives"))
    assert "<script" not in shown and "&lt;script&gt;" in storage.read_text(page)
