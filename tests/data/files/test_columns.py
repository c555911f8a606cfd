import json
import random

import pytest

from capo_jax import cli
from capo_jax.data import demo
from capo_jax.data.builders import load_corpus
from capo_jax.data.files.formats import text
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.summary import summarize
from capo_jax.errors import CapoError
from tests import support
from tests.data.files.writers import CLEAN, HEADER, as_rows, corpus, read, write
from tests.support import read_table


def test_each_column_is_taken_for_what_it_is(tmp_path, capsys):
    header = [
        "id",
        "Item_ID",
        "Headline",
        "Body {x}",
        "Worker",
        "gender",
        "LABEL",
        "gold",
        "comment",
        "seconds",
        "Round",
    ]
    rows = [
        [f"{i}{name}", i, f"head {i}", f"body {i}" * (name == "A"), name, gender, label, "x", f"c{i}{name}", i, 1]
        for i in range(4)
        for name, gender, label in ["Afx", "Bmy", "Cfx"]
    ]
    path = write(tmp_path / "a.csv", header, rows)
    found = corpus(path, input_columns=("Headline", "Body {x}"))
    assert [role.partition(":")[0] for role in found.notes["columns"][str(path)].values()] == [
        *("ignored", "item", "input", "input", "annotator", "annotator trait", "label"),
        *("ignored", "ignored", "ignored", "round"),
    ]
    assert found.traits["B"] == {"gender": "m"}
    assert found.task.prompt({"Headline": "{Body (x)}", "Body (x)": "b"}).endswith(
        "Headline: {Body (x)}\nBody (x): b\n"
    )
    assert cli.main(["data", "check", str(path), "--config.data.input_columns=Headline"]) == 0
    assert "annotator trait" in capsys.readouterr().out


def test_the_config_names_columns_labels_and_the_prompt(tmp_path):
    path = write(tmp_path / "a.csv", ["no", "story", "who", "verdict", "why", "part"], CLEAN)
    names = dict(
        zip(
            ["item", "annotator", "label", "explanation", "split"], ["no", "Who", "verdict", "why", "part"], strict=True
        )
    )
    options = {f"{role}_column": name for role, name in names.items()}
    options |= {"labels": ("positive", "neutral", "negative"), "scale": "ordinal", "instruction": "Rate."}
    found = load_corpus(str(path), ReadOptions(**options, template="> {story}", input_columns=("story",)))
    assert as_rows(found) == CLEAN
    assert (found.task.prompt({"story": "s"}), found.task.distance("positive", "negative")) == ("Rate.\n\n> s\n", 2)
    with pytest.raises(CapoError, match=r"data\.template 'stories'.*'story'"):
        load_corpus(str(path), ReadOptions(**options, template="{stories}"))


def test_a_seeded_split_keeps_equal_texts_together_whatever_the_order(tmp_path):
    rows = [[i, f"{'Text' if i % 2 else 'text '} {i // 2}", name, "x"] for i in range(200) for name in "AB"]

    def splits(rows, **options):
        return {row[0]: row[-1] for row in read(write(tmp_path / "a.csv", HEADER[:4], rows), **options)}

    found = splits(rows)
    assert [list(found.values()).count(split) for split in ("train", "dev", "test")] == [160, 20, 20]
    assert all(found[str(i)] == found[str(i + 1)] for i in range(0, 200, 2))
    assert splits(random.Random(0).sample(rows, len(rows))) == found != splits(rows, split_seed=1)


def test_without_ids_an_item_is_its_text(tmp_path):
    found = corpus(write(tmp_path / "a.csv", HEADER[1:], [row[1:] for row in CLEAN]))
    assert [row[1:] for row in as_rows(found)] == [row[1:] for row in CLEAN]
    assert [len(items) for items in found.splits.values()] == [1, 1, 0]


def test_skipped_rows_and_doubtful_data_are_shown(tmp_path):
    more = [
        ["9", "none", "Ann3", "neutral", "r", "train"],
        ["9", "none", "Ann1", "", "r", "train"],
        [*CLEAN[2][:2], "New", *CLEAN[2][3:]],
    ]
    warnings = "\n".join(summarize(corpus(write(tmp_path / "a.csv", HEADER, CLEAN + more)))["warnings"])
    assert f"Skipped 1 row(s) with no label: {tmp_path}/a.csv, row 7." in warnings
    assert "1 dev items have the same text as a train item" in warnings
    assert "unseen in training, so they get no model: New." in warnings
    assert "CAPO cannot train them: Ann3." in warnings


TOP = "id,text,annotator,label,split\n"


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", f"Title\n{TOP}1,a,A,x,train\n1,b,B,x,train", {}, "row 4: item '1' has two texts"),
        ("a.csv", "id,story,rater,label\n1,a,A,x\n1,b,B,x", {"input_columns": ("story",)}, "row 3: item '1' has two"),
        ("a.csv", f"{TOP}1,a,A,x,train\n1,a,B,z,train", {"labels": ("x", "y")}, "row 3: the label 'z' is not in"),
        ("a.csv", f"{TOP}1,a,A,x,holdout", {}, "row 2: the split 'holdout'"),
        ("a.csv", f"{TOP}1,a,A,x,train\n2,b,A,x,", {}, "row 3: no split"),
        ("a.csv", f"{TOP}1,a, b,A,x,train", {}, "row 2: 6 cells under a header of 5"),
        ("a.csv", f'{TOP}1,a,A,x,train\n2,"b,A,x,train\n3,c,A,x,train', {}, "row 3: a quoted cell is not closed"),
        ("a.csv", "id,text,who,label\n1,a,A,x", {}, "no annotator column. Name it with data.annotator_column"),
        ("a.csv", "id,text,rater,label,rating\n1,a,A,x,1", {}, "'label' and 'rating' could each be the label"),
        ("a.csv", "id,text,text,rater,label\n1,a,b,A,x", {}, "two columns called 'text'"),
        ("a.csv", "id,rater,label\n1,A,x", {}, "no column holds the items' text"),
        ("a.csv", TOP, {}, "holds no annotation"),
        ("a.csv", "", {}, "is empty"),
        ("a.csv", "id,text\n1,ééé\n".encode() + b"\xff", {"encoding": "utf-8"}, "line 3: not valid utf-8"),
        pytest.param("a.csv", f"{TOP}1,{'a' * 1_000_001},A,x,train", {}, "row 2: a field has more than", id="long"),
        pytest.param("a.jsonl", '{"text": "%s"}' % ("a" * 1_000_001), {}, "line 1: a field has more", id="long json"),
        pytest.param("a.json", "[" * 100_000, {}, "nested more than 32", id="deep"),
        ("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, {}, "line 1: JSON is nested more than 32"),
        ("a.jsonl", '{"id": 1}\n\n{"id": }', {}, "line 3, column 8: not valid JSON"),
        ("a.jsonl", '{"text": "\\ud800"}', {}, "line 1: half of a surrogate pair"),
        pytest.param("a.csv", "a," * 100_000, {}, "more than 20,000 columns", id="wide"),
        ("a.json", '{"1": {}, "1": {}}', {}, "the key '1' twice"),
        ("a.json", "[1]", {}, "record 1: expected an object"),
        ("a.json", '{"5": {"text": "t", "annotators": "A", "annotations": "0,1"}}', {}, "record 1: 1 annotators but 2"),
        ("a.xlsx", "not a workbook", {}, "not a whole xlsx"),
        ("a.parquet", "not Parquet", {}, "not a whole Parquet"),
        ("a.xls", "old", {}, "cannot read this kind of file"),
    ],
)
def test_bad_input_gets_the_file_the_place_and_the_cause(name, content, options, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(CapoError, match=message) as raised:
        load_corpus(str(tmp_path / name), ReadOptions(**options))
    assert str(raised.value).startswith(str(tmp_path / name))


def test_too_large_a_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
    with pytest.raises(CapoError, match="the limit is"):
        load_corpus(str(tmp_path / "a.csv"))


def test_a_dump_reads_back(tmp_path, capsys):
    assert cli.main(["data", "dump", "demo"]) == 0
    (tmp_path / "dump.jsonl").write_text(capsys.readouterr().out)
    assert corpus(tmp_path / "dump.jsonl").splits == load_corpus("demo").splits


@pytest.mark.full
def test_labels_alone_train_and_are_reported(tiny_model, tmp_path, capsys):
    rows = [
        [i.id, i.inputs["review"], a.annotator, a.label]
        for i in demo.generate_items("train", 40)
        for a in i.annotations
    ]
    settings = {"data.source": write(tmp_path / "a.csv", HEADER[:4], rows), "train.checkpoint_every": 99}
    arguments = support.run_arguments(tiny_model("llama"), **settings, methods="majority,profile,sft,capo")
    assert cli.main(["sweep", *arguments[1:], "--config.eval.splits=test", "--workdir", str(tmp_path / "work")]) == 0
    output = capsys.readouterr().out
    assert "label accuracy" in output and "attribution" not in output
    metrics = {row["metric"] for row in read_table(tmp_path / "work/results.csv")}
    assert {"nll", "label_accuracy", "preference_margin"} <= metrics
    assert cli.main(["data", "pairs", *arguments[1:]]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["chosen"].count("\n") == 1
