import json

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from capo_jax import cli
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Annotation, Corpus, Item
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError
from capo_jax.evaluation.annotators import interactions
from capo_jax.evaluation.annotators.audit import audit, removal_curve
from capo_jax.evaluation.annotators.consistency import self_consistency
from capo_jax.evaluation.annotators.votes import Votes
from tests import support
from tests.data.files.writers import HEADER, write
from tests.evaluation import planting


def synthetic(labels_by_annotator, count=2, ordinal=False, texts=None, traits=None):
    """A label below 0 is not given."""
    items = [
        Item(
            str(i),
            {"text": texts[i] if texts else f"item {i}"},
            tuple(Annotation(name, str(own[i]), "") for name, own in labels_by_annotator.items() if own[i] >= 0),
        )
        for i in range(len(next(iter(labels_by_annotator.values()))))
    ]
    return Corpus(
        "synthetic", Task("", "{text}", tuple(map(str, range(count))), ordinal), {"train": tuple(items)}, traits or {}
    )


@pytest.mark.parametrize(("count", "ordinal"), [(2, False), (3, False), (7, True)])
def test_fixed_response_is_flagged_and_dissent_and_small_counts_are_not(count, ordinal):
    rng = np.random.default_rng(0)
    truth = rng.integers(count, size=400)
    given = {f"usual{i}": np.where(rng.random(400) < 0.8, truth, rng.integers(count, size=400)) for i in range(8)}
    given |= {
        "constant": 0 * truth,
        "random": rng.integers(count, size=400),
        "contrary": (count - 1 - truth if ordinal else truth + 1) % count,
    }
    given["brief"] = np.where(np.arange(400) < 3, 0, -1)
    found = audit(synthetic(given, count, ordinal))
    assert list(found["annotators"])[:2] == ["constant", "random"]
    # With two labels, a coin is hard to tell from a weak annotator.
    assert found["fixed_response"] == (["constant", "random"] if count > 2 else ["constant"])
    assert found["annotators"]["contrary"]["kappa"] < 0.05
    assert "more than 5%" in found["warnings"][0]


def test_one_label_throughout_is_no_spam_where_everyone_gave_it():
    truth = (np.arange(400) >= 390).astype(int)
    assert not audit(synthetic({"A": truth, "B": truth, "C": truth, "D": np.where(truth, -1, 0)}))["fixed_response"]


def test_kappa_matches_scikit_learn_and_the_curve_a_worked_example():
    given = {"A": [0, 0, 1, 1], "B": [0, 1, 1, 1], "C": [0, 1, 0, 1]}
    votes = Votes.of(synthetic(given))
    assert votes.kappas()[0] == pytest.approx(cohen_kappa_score(given["A"] * 2, given["B"] + given["C"]))
    # Without C, item 1 goes from 2/3 to 1/2 and item 2 from 2/3 to 1.
    assert removal_curve(votes, np.array([2, 0, 1]))[1]["distortion"] == pytest.approx((1 / 6 + 1 / 3) / 4)


def test_repeats_show_agreement_drift_and_copying():
    def item(i):
        first = [Annotation(name, "1", f"my first reason {i}", "9") for name in ("drifts", "copies", "steady")]
        later = [Annotation("drifts", str(1 + i % 2), "a new reason", "10"), first[1]._replace(round="10")]
        return Item(str(i), {}, (*later, Annotation("steady", str(i if i < 3 else 1), "a new reason", "10"), *first))

    found = self_consistency(Task("", "", ("0", "1", "2"), ordinal=True), [item(i) for i in range(40)])
    assert [(own["agreement"], own["drift"], own["suspicious"]) for own in found.values()] == [
        (1, 0, True),
        (0.5, 0.5, False),
        (0.95, 0, False),
    ]
    assert [own["drift_p_value"] < 0.01 for own in found.values()] == [False, True, False]


def drift_between(earlier, later, *others):
    """1 if the rounds are taken in this order."""
    repeated = Item("1", {}, (Annotation("A", "1", "", later), Annotation("A", "0", "", earlier)))
    rest = Item("2", {}, tuple(Annotation(when, "0", "", when) for when in others))
    return self_consistency(Task("", "", ("0", "1")), [repeated, rest])["A"]["drift"]


def test_one_date_tells_whether_the_day_comes_first_in_all():
    assert drift_between("05/01/2024", "02/03/2024", "25/03/2024") == 1
    assert drift_between("5.1.24 09:00", "2.3.24 08:00", "25.3.24 10:00") == 1
    assert drift_between("05/01/2024", "02/03/2024", "03/25/2024") == -1
    assert drift_between("01/02/2024", "03/04/2024") == drift_between("2024-01-05", "2024-03-02") == 1
    with pytest.raises(CapoError, match=r"A labelled item '1' on '05/01/2024' and on '02/03/2024', and no date tells"):
        drift_between("05/01/2024", "02/03/2024")
    with pytest.raises(CapoError, match="'25/03/2024' has its day first, and '03/26/2024' its month"):
        drift_between("25/03/2024", "03/26/2024")


def crowd(seed, effect, annotators=40):
    """Items have effects of their own, and annotators effects and slopes, which plain errors would miss."""
    rng = np.random.default_rng(seed)
    lengths, own_effects = rng.integers(2, 30, 60), rng.normal(0, 1, 60)
    long = (np.log1p(lengths) - np.log1p(lengths).mean()) / np.log1p(lengths).std()
    scores = {
        f"A{i}": own_effects + rng.normal() + (rng.normal(0, 0.5) + effect * (i % 2)) * long for i in range(annotators)
    }
    traits = {
        f"A{i}": {"group": "ab"[i % 2], "same": "xy"[i % 2], "age": str(rng.integers(20, 60))}
        for i in range(annotators)
    }
    texts = [" ".join(f"w{j}" for j in range(n)) for n in lengths]
    corpus = synthetic({name: (own > 0).astype(int) for name, own in scores.items()}, texts=texts, traits=traits)
    return interactions.interactions(Votes.of(corpus), traits)


@pytest.mark.full
def test_the_regression_finds_a_planted_interaction_and_seldom_a_false_one():
    def significant(found):
        return [
            (t["trait"], t["feature"])
            for t in found["terms"]
            if t["trait"] and t["feature"] and t["p_corrected"] < 0.05
        ]

    assert significant(crowd(0, effect=1.5)) == [("group=b", "words")]
    assert sum(bool(significant(crowd(seed, effect=0))) for seed in range(60)) <= 6
    assert "too few annotators" in crowd(0, 1.5, annotators=6)["declined"]


def test_planted_spam_in_md_agreement_is_found_and_dissenters_are_kept(public_data):
    found = planting.removed(load_corpus("md-agreement"), seed=100)
    assert found["audit"]["always 0"] == found["audit"]["always 1"] == 5
    dissent = {name: sum(own[kind] for kind in planting.DISSENTERS) for name, own in found.items()}
    assert dissent["audit"] <= 1 < 8 <= dissent["kappa"]  # Of 15.


@pytest.fixture
def audited(tmp_path):
    rows = [
        [i, f"text {i}", name, i % 2 * (name[0] != "<")] for i in range(40) for name in ("A", "B", "C", "<script>$(x)")
    ]
    return str(write(tmp_path / "a.csv", HEADER[:4], rows))


def test_the_command_removes_nobody_unless_the_config_asks(audited, tmp_path, capsys):
    assert cli.main(["audit", audited, "--out", str(tmp_path / "page.html")]) == 0
    assert "'--config.data.exclude=<script>$(x)'" in capsys.readouterr().out
    assert "<script>" not in (tmp_path / "page.html").read_text()
    for flags, annotators in ([], 4), (["--config.data.exclude=<script>$(x)"], 3):
        assert cli.main(["audit", audited, "--json", *flags]) == 0
        found = json.loads(capsys.readouterr().out)
        assert (len(found["annotators"]), len(found["fixed_response"]), len(found["warnings"])) == (
            annotators,
            annotators - 3,
            1,
        )


@pytest.mark.full
def test_the_page_in_a_browser(audited, tmp_path):
    assert cli.main(["audit", audited, "--out", str(tmp_path / "page.html")]) == 0
    assert "&lt;script&gt;$(x)" in support.in_browser(tmp_path / "page.html", tmp_path)
