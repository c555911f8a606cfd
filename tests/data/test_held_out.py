"""What is scored is new to the model, and is the annotator's own."""

import json

import pytest

from capo_jax.data import additions
from capo_jax.data.builders import load_corpus
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.other_source import tested_on as scored_on
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError
from tests.data.files.writers import HEADER, as_rows, corpus, write

TASK = Task("", "{text}", ("x",))


def test_items_whose_inputs_stand_in_train_are_left_out_and_counted(tmp_path):
    texts = {"train": ["Fog.", "Hail."], "dev": ["fog. ", "Rain."], "test": ["Hail.", "Fog.", "Rain."]}
    rows = [[n, t, who, "x", "", split] for split, own in texts.items() for n, t in enumerate(own) for who in "AB"]
    found = corpus(write(tmp_path / "a.csv", HEADER, rows)).without_leaks()
    kept = {split: [item.inputs["text"] for item in items] for split, items in found.splits.items()}
    assert kept == {"train": ["Fog.", "Hail."], "dev": ["Rain."], "test": ["Rain."]}
    assert found.notes["leaks"] == {"dev": 1, "test": 2}
    assert found.without_leaks() == found


def test_a_second_source_may_spell_names_otherwise_and_share_no_item(tmp_path):
    first = write(tmp_path / "a.csv", HEADER[:4], [[1, "Fog.", "Al", "x"], [1, "Fog.", "Bo", "x"]])
    second = write(tmp_path / "b.csv", HEADER[:4], [[1, "Hail.", "AL", "x"], [2, "Rain.", "bo", "x"]])
    found = scored_on(load_corpus(str(first)), str(second), ReadOptions())
    assert sorted(a.annotator for item in found.splits["test"] for a in item.annotations) == ["Al", "Bo"]


def corrections(path, accepted, written, **more):
    lines = [
        {"annotator": "Al", "inputs": {"text": f"Text {n}"}, "label": "x", **more}
        | {"explanation": "A model's." if n < accepted else "Mine.", "model_written": n < accepted}
        for n in range(accepted + written)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def test_an_accepted_answer_is_no_annotation_of_the_persons(tmp_path):
    found = corpus(corrections(tmp_path / "a.jsonl", 8, 3))
    assert [row[4] for row in as_rows(found)] == ["Mine."] * 3
    assert found.notes["skipped"] == {"that a model wrote and the person only accepted": 8}


@pytest.mark.parametrize("more", [{}, {"split": "dev"}])
def test_adapt_learns_from_an_accepted_answer_and_never_holds_it_out(more, tmp_path):
    def read(written):
        path = corrections(tmp_path / "a.jsonl", 20, written, **more)
        return additions.read(path, [ReadOptions()], TASK, "Al", additions.History()).corpus.splits

    texts = {split: [a.explanation for i in items for a in i.annotations] for split, items in read(1).items()}
    assert texts == {"train": ["A model's."] * 20, "dev": ["Mine."], "test": []}
    with pytest.raises(CapoError, match="no new one in their own words to hold out"):
        read(0)
