import pytest

from capo_jax.data import demo
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import covering, keeping
from capo_jax.data.public import DATA_SETS


def test_training_fractions_are_nested_and_leave_dev_alone():
    corpus = load_corpus("demo")
    small, large = (corpus.train_fraction(fraction, seed=3) for fraction in (0.07, 0.5))
    ids = [{item.id for item in each.splits["train"]} for each in (small, large)]
    assert [len(each) for each in ids] == [28, 200]
    assert ids[0] < ids[1]
    assert small.digests["dev"] == corpus.digests["dev"]
    assert small.digests["train"] != corpus.digests["train"]


def test_folds_test_every_item_once_and_keep_a_context_together():
    folds = [load_corpus("demo").fold(index, 5).splits for index in range(5)]
    tested = [item.id for fold in folds for item in fold["test"]]
    assert len(tested) == len(set(tested)) == 500
    for fold in folds:
        contexts = [{item.inputs["review"] for item in items} for items in fold.values()]
        assert sum(map(len, contexts)) == len(set().union(*contexts)) < 500


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Label: -5\nExplanation: No: not at all.", ("-5", "No: not at all.")),
        (" label:5 \n\nEXPLANATION: Yes\n\nQuestion 1: more", ("5", "Yes")),
        ("Label: 55\nExplanation: x", None),
        ("Label: 5\nExplanation: ", None),
        ("Label: 5", None),
        ("I say Label: 5\nExplanation: x", None),
    ],
)
def test_parsing(text, answer):
    assert DATA_SETS["paraphrase"].task.parse(text) == answer


def test_users_text_is_formatted_once():
    assert demo.TASK.prompt({"review": "{review} {0} \\1"}).endswith("Review: {review} {0} \\1\n")


def test_amounts_for_each_annotator_are_exact_and_nested_and_keep_their_contrasts():
    corpus = load_corpus("demo")
    small, large, reseeded = (corpus.per_annotator(count, seed) for count, seed in ((7, 0), (50, 0), (7, 1)))
    assert [set(each.annotations_written.values()) for each in (small, large)] == [{7}, {50}]
    assert all(item in large.splits["train"] and len(item.annotations) == 4 for item in small.splits["train"])
    assert small.splits["train"] != reseeded.splits["train"]
    assert small.digests["test"] == corpus.digests["test"]
    assert corpus.per_annotator(7, 0, ["Ann2"]).annotations_written == {
        "Ann1": 400,
        "Ann2": 7,
        "Ann3": 400,
        "Ann4": 400,
    }
    assert corpus.per_annotator(401, 0) == corpus.per_annotator(0, 0) == corpus


def test_a_covering_draw_reaches_a_rare_annotator_and_takes_no_more_than_is_needed():
    every = load_corpus("demo").splits["train"]
    late = {item.id for item in every[-9:]}
    items = keeping(every, lambda item, name: name == ("Ann2" if item.id in late else "Ann1"))
    drawn = covering(items, ["Ann1", "Ann2"], 5, seed=0)
    assert (len(drawn & late), len(drawn - late)) == (5, 5)
    assert drawn < covering(items, ["Ann1", "Ann2"], 20, seed=0) > late
    assert drawn == covering(items[::-1], ["Ann1", "Ann2"], 5, seed=0) != covering(items, ["Ann1", "Ann2"], 5, seed=1)
    assert covering(items, ["Ann2"], 5, seed=0) == drawn & late
