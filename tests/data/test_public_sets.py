"""The readers of `puns` and `arguments`, on synthetic files of their form and on the real ones."""

import json

import pytest
from etils import epath

from capo_jax import cli
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.public_sets import arguments, puns
from capo_jax.data.summary import summarize

PAIR = """<annotatedArgumentPair><id>x_y</id>
<arg1><author>SECRET</author><stance>Yes</stance><text>One &amp;
two.</text><id>x</id></arg1><arg2><author>SECRET</author><stance>Yes</stance><text>Three.</text></arg2>
<debateMetaData><title>Tea?</title></debateMetaData><mTurkAssignments>{}</mTurkAssignments><goldLabel>a1</goldLabel>
</annotatedArgumentPair>"""
VOTE = "<mTurkAssignment><turkID>SECRET{}</turkID><value>a2</value><reason> Shorter.</reason></mTurkAssignment>"


def test_workers_are_numbered_by_how_much_they_wrote_and_debates_are_held_out(tmp_path):
    files = {"ban-plastic_no.xml": "CCA", "tea_no.xml": "AB", "tea_yes.xml": "B"}
    for name, workers in files.items():
        (tmp_path / name).write_text(f"<list>{PAIR.format(''.join(map(VOTE.format, workers)))}</list>")
    splits = arguments.read([epath.Path(tmp_path / name) for name in files])
    inputs = {"debate": "Tea?", "stance": "Yes", "a1": "One & two.", "a2": "Three."}
    assert splits["train"][1] == Item("x_y", inputs, (Annotation("Ann1", "a2", "Shorter."),))
    assert [a.annotator for a in splits["test"][0].annotations] == ["Ann3", "Ann3", "Ann2"]
    assert "SECRET" not in repr(splits)


def test_only_those_who_saw_a_joke_and_explained_it_are_kept(tmp_path):
    votes = {"Annotator_IDs": [0, 4, 7], "Natural language explanation": ["No joke.", " A pun. ", ""]}
    records = [{"ID": name, "Funniness (1-5)": [0, x, 3], **votes} for name, x in (("hom_12", 2), ("hom_3", 0))]
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.xml").write_text('<corpus><text id="hom_12"><word>Ha</word><word>!</word></text></corpus>')
    item = Item("hom_12", {"text": "Ha !"}, (Annotation("Ann5", "2", "A pun."),))
    assert puns.read([epath.Path(tmp_path / "a.json"), epath.Path(tmp_path / "a.xml")]) == {
        "train": (),
        "dev": (item,),
        "test": (),
    }


def test_a_check_lists_how_much_each_annotator_wrote(tmp_path, capsys):
    rows = ["1,train,a,Bo,no,Too cold.", "1,train,a,Cy,yes,Fine.", "2,train,b,Cy,no,Not at all.", "3,dev,c,Bo,no,Bad."]
    (tmp_path / "a.csv").write_text("\n".join(["item,split,text,annotator,label,explanation", *rows]))
    assert cli.main(["data", "check", str(tmp_path / "a.csv")]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line[:1] in (["Bo"], ["Cy"])] == [["Cy", *"2004"], ["Bo", *"1102"]]


@pytest.mark.full
def test_arguments_has_the_reference_counts(public_data):
    summary = summarize(load_corpus("arguments"))
    counts = [(split["items"], split["annotations"]) for split in summary["splits"].values()]
    assert counts == [(12061, 60170), (1711, 8530), (3155, 15745)]
    assert set(summary["written"]) == {f"Ann{number}" for number in range(1, 3816)}
    prolific = {name: own for name, own in summary["written"].items() if own["train"] >= 300}
    assert set(prolific) == {f"Ann{number}" for number in range(1, 27)}
    assert min(min(own["dev"], own["test"]) for own in prolific.values()) >= 20
    assert "745 test explanations stand verbatim in their annotator's train data." in summary["warnings"]
