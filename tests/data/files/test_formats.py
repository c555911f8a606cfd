import json
import random

import openpyxl
import pytest

from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import SPLITS
from tests.data.files.writers import CLEAN, HEADER, as_rows, corpus, read, widened, write

SUFFIXES = [".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet"]
WORDS = [
    "NA",
    "None",
    "null",
    "007",
    "3.0",
    "=1+1",
    "a,b",
    "a;b",
    "a\tb",
    "a\nb",
    '"',
    "'",
    "\\",
    "{x}",
    "é",
    "猫",
    "🙂",
    ",]",
]


def random_rows(seed):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))

    labels = rng.choice([["yes", "no", "NA"], ["-5", "0", "3"]])
    people = ["01", "Ann 2", "None", "Zoë"]
    return [
        [f"{item:03}", f"{shown} {item}", name, rng.choice(labels), text(), split]
        for split in SPLITS
        for item, shown in enumerate(text() for _ in range(rng.randint(1, 5)))
        for name in sorted(rng.sample(people, rng.randint(1 if item else 2, 4)))
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("seed", range(8))
def test_random_annotations_come_back_equal(suffix, seed, tmp_path):
    rows = random_rows(seed)
    assert read(write(tmp_path / f"long{suffix}", HEADER, rows)) == rows
    assert read(write(tmp_path / f"wide{suffix}", *widened(rows))) == rows
    (tmp_path / "splits").mkdir()
    for split, name in zip(SPLITS, ["my_train", "validation", "NliTest"], strict=True):
        write(tmp_path / "splits" / f"{name}{suffix}", HEADER[:-1], [row[:-1] for row in rows if row[-1] == split])
    assert read(tmp_path / "splits") == rows


def test_a_file_goes_through_tfds_and_is_read_again_when_it_changes(tmp_path):
    for rows in random_rows(0), CLEAN:
        path = write(tmp_path / "a.csv", HEADER, rows)
        found = load_corpus(str(path))
        assert (as_rows(found), found.task) == (rows, corpus(path).task)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(("separator", "newline"), [(",", "\r\n"), (";", "\n"), ("\t", "\r")])
def test_encodings_separators_and_line_ends(encoding, separator, newline, tmp_path):
    keys = {"encoding": encoding} if encoding == "cp1252" else {}
    assert read(write(tmp_path / "a.csv", HEADER, CLEAN, separator, encoding, newline), **keys) == CLEAN


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_title_empty_rows_padding_and_other_spellings(suffix, tmp_path):
    header = ["Item ID", " TEXT", "Rater", "Rating", "Rationale", "Split"]
    rows = [[f" {cell}  " for cell in row] for row in CLEAN]
    rows[0][3], rows[2][5], rows[3][5] = "Neutral", "validation", "Dev"
    found = corpus(
        write(tmp_path / f"a{suffix}", ['Our "study", 2nd round'], [[], header, *rows[:2], [""] * 6, *rows[2:]])
    )
    assert as_rows(found) == CLEAN
    assert found.notes["skipped"] == {"with nothing in them": 1}


def test_padding_around_quotes_and_a_tsv_that_quotes_nothing(tmp_path):
    (tmp_path / "a.csv").write_text('id, text, rater, label\n1, "a, ""b"" , c" , A, x\n')
    (tmp_path / "a.tsv").write_text('id\ttext\trater\tlabel\n1\t"Go" he said\tA\tx\n2\t"Open\tA\ty\n')
    assert [row[1] for row in read(tmp_path / "a.csv")] == ['a, "b" , c']
    assert {row[1] for row in read(tmp_path / "a.tsv")} == {'"Go" he said', '"Open'}


@pytest.mark.parametrize("suffix", [".csv", ".json", ".xlsx"])
def test_numbers_make_a_scale_with_no_gaps(suffix, tmp_path):
    rows = [[1, "a", name, label] for name, label in zip("ABCDE", [3, 3.0, "3.0", -1, 2], strict=True)]
    found = corpus(write(tmp_path / f"a{suffix}", HEADER[:4], rows))
    assert [row[3] for row in as_rows(found)] == ["3", "3", "3", "-1", "2"]
    assert (found.task.labels, found.task.ordinal) == (("-1", "0", "1", "2", "3"), True)


def test_a_workbook_with_a_sheet_for_each_split_and_notes(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read this first"])
    for split in ("train", "dev"):
        for row in [HEADER[:-1], *(row[:-1] for row in CLEAN if row[-1] == split)]:
            (book[split] if split in book else book.create_sheet(split)).append(row)
    book["train"]["A2"].value, book["train"]["A2"].number_format = 7, "000"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == CLEAN


def test_nested_json_with_trailing_commas(tmp_path):
    (tmp_path / "a.json").write_text("""{"validation": [
        {"id": 7, "inputs": {"text": "a,]"}, "annotations": [
            {"id": 1, "worker": "A", "label": ["x", "y"], "reason": "r",}, {"id": 2, "worker": "B", "label": "x"},
        ],},
    ], "train": [{"id": 7, "text": "b", "annotations": {"A": {"label": "x"}, "B": {"label": "y"}}}]}""")
    assert read(tmp_path / "a.json") == [
        ["7", "b", "A", "x", "", "train"],
        ["7", "b", "B", "y", "", "train"],
        ["7", "a,]", "A", "x", "r", "dev"],
        ["7", "a,]", "A", "y", "r", "dev"],
        ["7", "a,]", "B", "x", "", "dev"],
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"id": 1, "text": "a b", "annotators": ["A", "B"], "labels": ["x", "y"]}'),
        ("a.jsonl", '{"id": 1, "text": "a b", "labels": {"A": "x", "B": "y"}}'),
        ("a.jsonl", '[{"id": 1, "text": "a b", "annotations": {"A": "x", "B": "y"}}]'),
        ("a.json", '{"id": [1, 1], "text": ["a b", "a b"], "rater": ["A", "B"], "label": ["x", "y"]}'),
        ("a.csv", "id,item,rater,label\n1,a b,A,x\nid,item,rater,label\n1,a b,B,y\n"),
        ("a.csv", "id,text,label_A,B Label,gold_label\n1,a b,x,y,x\n"),
    ],
)
def test_other_shapes(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == [["1", "a b", "A", "x", "", "train"], ["1", "a b", "B", "y", "", "train"]]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"text": "t", "annotators": "A,B", "annotations": "0,1"}, [["t", "A", "0"], ["t", "B", "1"]]),
        (
            {"text": {"post": "p", "reply": "r"}, "annotations": {"A": 0.0, " B": "6"}},
            [["p", "r", "A", "0"], ["p", "r", "B", "6"]],
        ),
        (
            {
                "annotation task": "abusivness detection",
                "text": '{"user": "u"}',
                "annotators": "A,B",
                "annotations": "-2,0",
            },
            [["u", "A", "1"], ["u", "B", "0"]],
        ),
    ],
)
def test_any_lewidi_file_with_its_metadata(entry, expected, tmp_path):
    withheld = entry | {"annotations": ""}
    (tmp_path / "X_dev.json").write_text(json.dumps({"1": entry | {"other_info": {"level": 1.0}}, "2": withheld}))
    (tmp_path / "X_annotators_meta.json").write_text('{"A": {"Age": "26",}, "B": {"Age": 30},}')
    found = corpus(tmp_path)
    assert as_rows(found) == [["1", *row, "", "dev"] for row in expected]
    assert (found.traits, found.notes["skipped"]) == ({"A": {"Age": "26"}, "B": {"Age": "30"}}, {"with no label": 1})


def test_the_original_varierr_can_keep_only_validated_explanations(public_data):
    path = public_data / "varierr.json"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    counts = [sum(n or 0 for r in records for n in r[f"label_count_round_{i}"].values()) for i in (1, 2)]
    assert [len(read(path, validated_only=only)) for only in (False, True)] == counts
