import json

import numpy as np
import pytest

from capo_jax import cli
from capo_jax.data.corpus import Annotation, Corpus, Item
from capo_jax.data.tasks import Task
from capo_jax.evaluation.annotators import analysis, analysis_page
from capo_jax.evaluation.annotators.analysis import variance_share
from tests import support


def analyze(capsys, *arguments):
    assert cli.main(["analyze", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_worked_variance():
    assert variance_share(np.array([[0.0], [2], [4], [6]]), np.array([0, 0, 1, 1])) == pytest.approx(16 / 20)


def test_planted_styles_are_found_and_shuffling_removes_them(capsys, tiny_model, tmp_path):
    found = analyze(capsys, "demo", "--encoder", tiny_model("bert"), "--out", tmp_path / "page.html")
    assert found["attribution"]["raw"]["20"] > found["attribution"]["raw"]["1"] > 0.5
    assert found["p_value"]["raw"]["1"] == 0.005
    assert found["labels"]["Ann1"]["positive"] > 2 * found["labels"]["Ann2"]["positive"]
    assert {"clearly", "obviously"} & set(" ".join(found["phrases"]["Ann3"]).split())
    assert "The annotators can be told apart" in (tmp_path / "page.html").read_text()
    shuffled = analyze(capsys, "demo", "--encoder", tiny_model("bert"), "--shuffle-authors")
    assert shuffled["attribution"]["raw"]["1"] == pytest.approx(0.25, abs=0.08)
    assert shuffled["p_value"]["raw"]["1"] > 0.05


def test_a_crowd_is_analysed_through_those_who_wrote_most(monkeypatch):
    def item(index):
        people = [f"regular {index % 30}", f"passer-by {index}"]
        return Item(str(index), {"text": "t"}, tuple(Annotation(name, "x", name) for name in people))

    def embed(texts):
        return np.eye(31)[[int(text.split()[1]) if "regular" in text else 30 for text in texts]]

    splits = {"train": tuple(map(item, range(120))), "test": tuple(map(item, range(120, 180)))}
    found = analysis.analyze(Corpus("crowd", Task("", "{text}", ("x",)), splits), embed)
    assert (found["annotators"], found["crowd"]) == (sorted(f"regular {n}" for n in range(30)), 150)
    assert (found["attribution"]["raw"]["1"], found["p_value"]["raw"]["1"]) == (1, 0.005)
    assert "the 30 who wrote most, of 150" in analysis_page.verdict(found)
    monkeypatch.setattr(analysis, "MOST_ANNOTATIONS", 100)
    found = analysis.analyze(Corpus("crowd", Task("", "{text}", ("x",)), splits), embed)
    assert {f"regular {n}" for n in range(0, 30, 3)} == {name for name in found["annotators"] if "regular" in name}


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("varierr", [0.599, 0.011, 0.60, 0.65, 0.97, 0.99, 0.78, 0.70]),
        ("paraphrase", [0.292, 0.146, 0.93, 0.96, 1.00, 1.00, 0.97, 0.96]),
    ],
)
def test_public_data_gives_the_reference_figures(public_data, capsys, tmp_path, name, expected):
    found = analyze(capsys, name, "--out", tmp_path / "page.html")
    accuracies = [found["attribution"][space][size] for size in ("1", "20") for space in ("raw", "residual")]
    assert [*found["variance"].values(), *accuracies, *found["characters"].values()] == pytest.approx(
        expected, abs=0.05
    )
    assert [*found["shuffled"]["raw"].values(), *found["shuffled"]["residual"].values()] == pytest.approx(
        [0.25] * 16, abs=0.05
    )
    shuffled = analyze(capsys, name, "--shuffle-authors")["attribution"]
    assert [shuffled["raw"]["1"], shuffled["residual"]["1"]] == pytest.approx([0.25, 0.25], abs=0.08)
    assert support.in_browser(tmp_path / "page.html", tmp_path).count("<img") == 3
