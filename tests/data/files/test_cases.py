"""Synthetic files in the shapes of public data sets and of tools' exports, and a clean table changed at random."""

import json
import pathlib
import random
import re
import shlex

import pandas as pd
import pytest

from capo_jax import cli
from capo_jax.errors import CapoError
from tests.data.files.writers import PEOPLE, STUDY, TEXTS, as_rows, corpus, found_in, pasted, read, write

CASES = pathlib.Path(__file__).parent / "cases"
GOOD_OR_BAD = ("bad", "good")
SOUP = "The soup was cold."
CHAT = f"user: {SOUP}\nassistant: Thank you for telling us about the soup."
WHY = "I think the soup is bad."


@pytest.mark.parametrize(
    ("name", "given", "needed", "labels", "annotations", "first"),
    [
        ("row_as_header.csv", {}, {"label_column": "sentiment"}, GOOD_OR_BAD, 12, (SOUP, "Ann1", "bad", WHY)),
        ("row_as_header_refused.csv", {}, {"label_column": "verdict"}, GOOD_OR_BAD, 12, (SOUP, "rater1", "bad", "")),
        ("chat_messages.jsonl", {}, {}, GOOD_OR_BAD, 12, (CHAT, "kim", "bad", WHY)),
        (
            "lists_named_label.jsonl",
            {},
            {"label_column": "quality", "explanation_column": "why"},
            tuple("12345"),
            12,
            (SOUP, "kim", "1", WHY),
        ),
        ("appen_full.csv", {}, {}, GOOD_OR_BAD, 8, (SOUP, "41", "bad", WHY)),
        ("appen_full.csv", {"label_column": "verdict"}, {}, GOOD_OR_BAD, 8, (SOUP, "41", "bad", WHY)),
        (
            "second_answer.csv",
            {"label_column": "severity"},
            {"input_columns": ("source", "target")},
            ("clean", "major"),
            12,
            (SOUP, "Satz Nummer 0 steht hier.", "kim", "major", ""),
        ),
        ("qualtrics_long.csv", {"annotator_column": "PROLIFIC_PID"}, {}, GOOD_OR_BAD, 12, (SOUP, "p0", "bad", WHY)),
        ("sagemaker.json", {}, {}, GOOD_OR_BAD, 12, (SOUP, "private.region.w0", "bad", "")),
        ("held_out_flag.tsv", {}, {}, GOOD_OR_BAD, 12, (SOUP, "worker_0", "bad", "")),
        ("lists_and_rewrites.jsonl", {}, {}, GOOD_OR_BAD, 12, (SOUP, "kim", "bad", "")),
        ("argilla1_hub.jsonl", {}, {}, GOOD_OR_BAD, 8, (SOUP, "u0", "bad", WHY)),
        (
            "two_conversations.jsonl",
            {},
            {"annotator_column": "judge", "label_column": "winner"},
            ("model_a", "model_b"),
            12,
            (CHAT, f"user: {SOUP}\nassistant: We do not care, guest number 0.", "expert_0", "model_b", ""),
        ),
        (
            "ls_pairwise.json",
            {"label_column": "better"},
            {},
            ("left", "right"),
            12,
            (SOUP, "Thank you for telling us about the soup.", "We do not care, guest number 0.", "1", "right", WHY),
        ),
    ],
)
def test_a_case_is_read_rightly_or_by_its_refusals_command(name, given, needed, labels, annotations, first):
    assert not needed or pasted(CASES / name, **given) == given | needed
    found = corpus(CASES / name, **given, **needed)
    assert (sum(map(len, found.splits.values())), len(as_rows(found)), found.task.labels) == (4, annotations, labels)
    assert first in found_in(found)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("label_counts.jsonl", "holds counts of labels"),
        ("qualtrics.csv", "Qualtrics export. With a row for each person"),
    ],
)
def test_a_case_that_no_key_reads_is_refused_with_the_cause(name, cause):
    with pytest.raises(CapoError, match=cause):
        corpus(CASES / name)


@pytest.mark.parametrize(("column", "name"), [("annotator", "rater"), ("annotator", "annotator_"), ("user", "Ann")])
def test_a_refusal_shows_the_columns_and_its_command_runs(column, name, tmp_path, capsys):
    content = (CASES / "row_as_header.csv").read_text().replace("annotator", column).replace("Ann", name)
    (tmp_path / "my $file.csv").write_text(content)
    assert cli.main(["data", "check", str(tmp_path / "my $file.csv")]) == 2
    message = capsys.readouterr().err
    assert "no label column" in message and "'sentiment': 'bad', 'good'" in message
    assert cli.main([*shlex.split(message.splitlines()[-1])[1:], "--json"]) == 0
    splits = json.loads(capsys.readouterr().out)["splits"].values()
    assert [(own["annotators"], tuple(own["labels"])) for own in splits] == [(3, GOOD_OR_BAD)] * 3


def test_keys_win_in_every_layout(tmp_path):
    assert corpus(CASES / "ls_pairwise.json", input_columns=("answer2",)).task.input_names == ["answer2"]
    assert len({row[0] for row in read(CASES / "appen_full.csv", item_column="_id")}) == 8
    assert {row[1] for row in found_in(corpus(CASES / "appen_full.csv", annotator_column="_country"))} == {"USA", "GBR"}
    assert not corpus(CASES / "argilla1_hub.jsonl", explanation_column="none").task.needs_explanation
    entry = {"text": {"post": "p", "reply": "r"}, "annotations": {"A": "0", "B": "1"}}
    (tmp_path / "a.json").write_text(json.dumps({"1": entry}))
    assert corpus(tmp_path / "a.json", input_columns=("reply",)).task.input_names == ["reply"]


def test_a_table_as_pandas_writes_it_by_default(tmp_path):
    pd.DataFrame(STUDY, columns=["text", "rater", "label", "reason"]).to_json(tmp_path / "a.json")
    assert found_in(corpus(tmp_path / "a.json")) == STUDY


def test_lists_that_no_role_uses_are_ignored(tmp_path):
    spans = [{"start": 0, "label": "cue"}, {"start": 4, "label": "cue"}]
    records = [
        {
            "text": text,
            "rater": who,
            "label": label,
            "reason": why,
            "spans": spans,
            "tags": ["a", "b"],
            "seen": [{}, {}],
        }
        for text, who, label, why in STUDY
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert found_in(corpus(tmp_path / "a.json")) == STUDY


OTHER_NAMES = "no story who verdict why part sentiment user kind col1 Q3 source target notes gold_label Ann1 x_label y"
MORE_COLUMNS = {
    "row number": lambda row, item, person: row,
    "seconds": lambda row, item, person: 7 * row % 11,
    "time stamp": lambda row, item, person: f"2024-03-{item + 1:02} 10:{row:02}",
    "flag": lambda row, item, person: item % 2 == 0,
    "gold": lambda row, item, person: ["calm", "tense"][item % 2],
    "batch": lambda row, item, person: f"b{item // 2}",
    "trait": lambda row, item, person: ["north", "south"][person % 2],
    "second answer": lambda row, item, person: ["near", "far"][row * row % 5 % 2],
    "remark": lambda row, item, person: f"I was not sure of row {row}",
    "summary": lambda row, item, person: f"Most found item {item} calm",
    "votes": lambda row, item, person: str(["calm", "tense", "calm"][item % 2 :]),
    "empty": lambda row, item, person: "",
}


def clean_columns(rng):
    places = [(row, TEXTS.index(text), PEOPLE.index(who)) for row, (text, who, *_) in enumerate(STUDY)]
    columns = dict(zip(["text", "annotator", "label", "explanation"], zip(*STUDY, strict=True), strict=True))
    optional = {
        "item": [item for _, item, _ in places],
        "split": [["train", "train", "dev", "test"][item] for _, item, _ in places],
        "question": [f"Is forecast {item} alarming?" for _, item, _ in places],
    }
    return places, columns | {name: cells for name, cells in optional.items() if rng.random() < 0.5}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_renamed_reordered_and_added_columns_give_the_clean_result_or_a_refusal(suffix, tmp_path):
    def result(columns):
        found = read(write(tmp_path / f"a{suffix}", list(columns), list(zip(*columns.values(), strict=True))))
        return sorted((sorted(row[1:-4]), row[-4:-1], row[-1] * has_split) for row in found)

    outcomes = []
    for seed in range(300):
        rng = random.Random(seed)
        places, columns = clean_columns(rng)
        has_split, unused = "split" in columns, rng.sample(OTHER_NAMES.split(), 12)
        clean = result(columns)
        changed = [(unused.pop() if rng.random() < 0.2 else name, cells) for name, cells in columns.items()]
        for make in rng.sample(list(MORE_COLUMNS.values()), rng.randint(0, 4)):
            changed.append((unused.pop(), [make(*place) for place in places]))
        try:
            assert result(dict(rng.sample(changed, len(changed)))) == clean, (seed, [name for name, _ in changed])
            outcomes.append("read")
        except CapoError as error:
            assert re.search(r"data\.\w+", str(error))
            outcomes.append("refused")
    assert min(map(outcomes.count, ("read", "refused"))) > 50
