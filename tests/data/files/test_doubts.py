"""What could be misread is read rightly, or is named."""

import json
import unicodedata

import pytest

from capo_jax import cli
from capo_jax.errors import CapoError
from tests.data.files.writers import HEADER, PEOPLE, STUDY, TEXTS, corpus, found_in, pasted, read, write

LONG = ["text", "annotator", "label", "explanation"]


def with_column(path, name, cell, items=16):
    rows = [
        [i, f"Forecast number {i}", who, ["calm", "tense"][i % 2 ^ (i == j)], cell(i, j)]
        for i in range(items)
        for j, who in enumerate(PEOPLE)
    ]
    return write(path, [*HEADER[:4], name], rows)


@pytest.mark.parametrize(
    ("name", "cell", "is_named"),
    [
        ("shares", lambda i, j: f"[0.{i}, 0.33]", False),
        ("posted", lambda i, j: f"Mon Jan {i + 1:02} 10:00:00 PST 2024", False),
        ("crowd", lambda i, j: str(["e", "n", "ec"[i % 2]]), False),
        ("crowd", lambda i, j: str({"e": i, "n": 3}), False),
        ("crowd", lambda i, j: f"pos,pos,{['neg', 'pos'][i % 3 > 0]}", True),
        ("causes", lambda i, j: ["vague", "vague,irony", "irony"][i % 3], True),
        ("ground_truth", lambda i, j: f"kind {i}", True),
        ("key", lambda i, j: ["QUIET", "ROUGH"][i % 2], True),
        ("generator_name", lambda i, j: f"model-{i % 7}", True),
        ("about", lambda i, j: "Read the forecast, and judge it", True),
        ("aside", lambda i, j: f"I am unsure of {i}" * (i % 5 == j == 1), True),
        ("kind", lambda i, j: ["near", "far"][(i + j) % 2], True),
    ],
)
def test_a_column_that_nothing_declares_stays_out_of_the_prompt(name, cell, is_named, tmp_path):
    found = corpus(with_column(tmp_path / "a.csv", name, cell))
    assert found.task.input_names == list(found.splits["train"][0].inputs) == ["text"]
    assert (f"Left out of the prompt: {name!r}" in "".join(found.notes["warnings"])) == is_named


@pytest.mark.parametrize(
    ("name", "cell", "keys"),
    [
        ("model_response", lambda i, j: f"It will be {i} degrees", {"input_columns": ("text", "model_response")}),
        ("head, line", lambda i, j: f"A storm at {i}" * (j == 0), {"input_columns": ("text", "head, line")}),
        ("$(word)", lambda i, j: "abcdefghijklmnop"[i] * 3, {"input_columns": ("text", "$(word)")}),
        ("notes", lambda i, j: f"We argued over {i}", {"input_columns": ("text",)}),
        ("why", lambda i, j: f"It is {i} or {j}", {"explanation_column": "why"}),
        ("part", lambda i, j: ["train", "Test"][i % 2], {"split_column": "part"}),
    ],
)
def test_a_column_that_could_have_a_role_is_asked_about(name, cell, keys, tmp_path):
    path = with_column(tmp_path / "a.csv", name, cell)
    assert pasted(path) == keys
    assert corpus(path, **keys).task.input_names == list(keys.get("input_columns", ["text"]))
    declined = corpus(path, input_columns=("text",), explanation_column="none", split_column="none")
    assert (declined.notes["split"], {row[-1] for row in found_in(declined)}) == ("seeded", {""})


def test_without_ids_a_column_that_tells_one_texts_items_apart_is_asked_about(tmp_path):
    rows = [[*row, aim] for row in STUDY for aim in ("sailors", "farmers")]
    path = write(tmp_path / "a.csv", [*LONG, "aim"], rows)
    assert pasted(path) == {"input_columns": ("text", "aim")}


def test_an_answer_with_an_inputs_name_never_enters_the_prompt(tmp_path):
    path = write(tmp_path / "a.csv", [*LONG, "reply"], [[*row, row[2][0]] for row in STUDY])
    assert pasted(path, "'reply' has an input's name, but differs") == {"input_columns": ("text",)}


def test_the_only_text_left_is_the_input_whatever_its_name(tmp_path):
    assert found_in(corpus(write(tmp_path / "a.csv", ["notes", *LONG[1:]], STUDY))) == STUDY


def test_the_check_shows_a_whole_prompt_and_response(tmp_path, capsys):
    assert cli.main(["data", "check", str(write(tmp_path / "a.csv", LONG, STUDY[:1]))]) == 0
    text, _, label, why = STUDY[0]
    assert f"and explain it.\n\nText: {text}\nLabel: {label}\nExplanation: {why}\n" in capsys.readouterr().out


def test_an_items_gold_label_does_not_replace_its_annotations(tmp_path):
    votes = [{"annotator": "A", "label": "x", "aim": "Sailors"}, {"annotator": "B", "label": "y", "aim": "Sailors"}]
    record = {"id": 1, "label": "x", "annotations": votes, "rationales": [[0, 1, 1]], "post_tokens": ["fog", "again"]}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert found_in(corpus(tmp_path / "a.jsonl")) == [("fog again", "A", "x", ""), ("fog again", "B", "y", "")]


@pytest.mark.parametrize("header", [["who", "story", "story_rated_label"], ["who", "text", "mood_label"]])
def test_a_long_table_is_not_taken_for_a_wide_one(header, tmp_path):
    path = write(tmp_path / "a.csv", header, [[who, text, label] for text, who, label, _ in STUDY])
    assert found_in(corpus(path, **pasted(path))) == [(*row[:3], "") for row in STUDY]
    with pytest.raises(CapoError, match="no annotator column"):
        corpus(write(path, header[1:], [[text, "calm"] for text in TEXTS]))


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (["text", "mood_label", "area_label"], [["a b", "x", "sea"], ["c d", "y", "land"]], "no label in common"),
        (["text", "label_x", "label_y"], [[f"a {i}", i % 2, 1 - i % 2] for i in range(8)], "marks just one"),
        (["text", "reply", "text_label", "reply_label"], [["a b c", "d e f", "x", "x"]], "named after the texts"),
    ],
)
def test_no_annotators_are_made_of_column_names(header, rows, message, tmp_path):
    path = write(tmp_path / "a.csv", header, rows)
    with pytest.raises(CapoError, match=f"{message}.*label_column=label"):
        corpus(path)
    assert len(read(path, label_column="label")) == 2 * len(rows)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[text, who, who] for text, who, *_ in STUDY], "the labels are the annotators' names"),
        ([[f"{text} {who}", who, label] for text, who, label, _ in STUDY], "no item has two annotators"),
        ([[text, "human", label] for text, _, label, _ in STUDY], "no item has two annotators"),
        ([["Fog.", "A", '{"mood": "calm"}']], "row 2: the label .* holds JSON or a line break"),
        ([["Fog.", "A", "calm\ntense"]], "row 2: the label .* holds JSON or a line break"),
        ([["Fog.", "A\nB", "calm"]], "row 2: the name .* holds JSON or a line break"),
        ([["Fog.", '{"id": 1}', "calm"]], "row 2: the name .* holds JSON or a line break"),
        ([["Fog.", who, label] for who, label in zip("ABC", ["1", "2", "1,2"], strict=True)], "one number or two"),
        ([["Fog.", "aB", "x"], ["Fog.", "Ab", "y"]], "'aB' and 'Ab' both labelled item"),
    ],
)
def test_a_reading_that_makes_no_sense_is_refused(rows, message, tmp_path):
    with pytest.raises(CapoError, match=message):
        corpus(write(tmp_path / "a.csv", LONG[:3], rows))


@pytest.mark.parametrize(
    ("header", "rows", "role"),
    [
        (["label", "rater", "answer"], [["x", "A", "x"], ["x", "B", "y"], ["y", "A", "y"]], "label"),
        (
            ["label", "annotator", "worker_id"],
            [["x", "human", "A"], ["y", "human", "B"], ["y", "human", "C"]],
            "annotator",
        ),
    ],
)
def test_a_usual_name_on_the_wrong_column_is_doubted(header, rows, role, tmp_path):
    path = write(tmp_path / "a.csv", ["id", "text", *header], [[n // 2, f"t{n // 2}", *r] for n, r in enumerate(rows)])
    assert pasted(path, f"could each be the {role}") == {f"{role}_column": header[2]}


def test_files_are_annotators_only_if_they_share_items(tmp_path):
    for name, text in ("batch1", "Fog."), ("batch2", "Hail."):
        write(tmp_path / f"{name}.csv", ["text", "label"], [[text, "x"]])
    with pytest.raises(CapoError, match=r"no item has two annotators.*annotator_column=file"):
        corpus(tmp_path)
    assert [row[1] for row in found_in(corpus(tmp_path, annotator_column="file"))] == ["batch1", "batch2"]


def test_files_that_all_say_annotator_1_get_the_setting_that_parts_them(tmp_path):
    for person in PEOPLE:
        write(tmp_path / f"{person}.csv", LONG, [[text, 1, *rest] for text, who, *rest in STUDY if who == person])
    assert pasted(tmp_path) == {"annotator_column": "file"}
    assert found_in(corpus(tmp_path, annotator_column="file")) == STUDY


def test_in_one_persons_file_a_second_text_is_first_asked_about_as_the_explanation(tmp_path):
    for person in PEOPLE:
        write(tmp_path / f"{person}.csv", ["text", "label", "why"], [[t, *a] for t, who, *a in STUDY if who == person])
    assert found_in(corpus(tmp_path, **pasted(tmp_path))) == STUDY


def test_ids_that_each_annotator_numbers_afresh(tmp_path):
    rows = [[(TEXTS.index(row[0]) + PEOPLE.index(row[1])) % 4, *row] for row in STUDY]
    path = write(tmp_path / "a.csv", ["id", *LONG], rows)
    assert pasted(path) == {"item_column": "inputs"}
    assert [len({row[0] for row in read(path, item_column=name)}) for name in ("inputs", "text")] == [4, 4]


def test_two_texts_are_shown_where_they_differ(tmp_path):
    path = write(tmp_path / "a.csv", HEADER[:4], [[1, "Fog, " * 30 + end, end, "x"] for end in "AB"])
    with pytest.raises(CapoError, match=r"differ from character 151: '…(Fog, )+B' here, and '…(Fog, )+A' above"):
        corpus(path)


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        *((cell, ["x", "y"]) for cell in ("x | y", "X;y", "x, y", "x#y", "['x', 'y']", "['x' 'y']", '["x","y"]')),
        ("x|z", ["x", "z"]),
        ("x.", ["x"]),
        *((cell, [cell]) for cell in ("x, but only just", "x/y", "x#", "[other]")),
    ],
)
def test_several_labels_in_a_cell(cell, labels, tmp_path):
    path = write(tmp_path / "a.csv", LONG, [["Fog.", "A", cell, "r"], ["Fog.", "B", "x", "r"], ["Fog.", "C", "y", "r"]])
    found = corpus(path)
    assert [row[2:] for row in found_in(found) if row[1] == "A"] == [(label, "r") for label in labels]
    assert (set(found.task.labels), found.task.multilabel) == ({"x", "y", *labels}, len(labels) > 1)


def test_a_comma_in_a_name_and_in_a_label_makes_no_lists(tmp_path):
    rows = [["Fog.", "Al, B.", "yes, fully"], ["Fog.", "Cy, D.", "no, hardly"]]
    assert [row[1:4] for row in read(write(tmp_path / "a.csv", LONG[:3], rows))] == rows


def test_a_label_that_the_config_lists_is_not_split(tmp_path):
    path = write(tmp_path / "a.csv", LONG[:3], [["Fog.", "A", "x | y"], ["Fog.", "B", "x"]])
    assert [row[3] for row in read(path, labels=("x", "x | y"))] == ["x | y", "x"]


def test_rejected_work_goes_and_rejected_papers_stay(tmp_path):
    def kept(is_rejected):
        rows = [[*row, "Rejected" if is_rejected(*row[:2]) else "Approved"] for row in STUDY]
        return found_in(corpus(write(tmp_path / "a.csv", [*LONG, "status"], rows)))

    assert kept(lambda text, who: who == "al") == [row for row in STUDY if row[1] != "al"]
    assert kept(lambda text, who: text == TEXTS[0]) == STUDY


def test_a_name_in_two_normal_forms_is_one_annotator(tmp_path):
    rows = [[unicodedata.normalize(form, cell) for cell in ("Café.", "Zoë", form)] for form in ("NFD", "NFC")]
    found = corpus(write(tmp_path / "a.csv", LONG[:3], rows))
    assert (found.annotators, len(found.splits["train"])) == (("Zoë",), 1)
    rows = [[one, "Fog.", one, "x"] for one in ("1", "\N{FULLWIDTH DIGIT ONE}")]
    assert {tuple(row[:3]) for row in read(write(tmp_path / "a.csv", HEADER[:4], rows))} == {("1", "Fog.", "1")}


def test_names_that_differ_in_case_or_as_numbers_are_one_person(tmp_path):
    rows = [["Fog.", "Al", "x"], ["Fog.", "7.0", "x"], ["Hail.", "al", "x"], ["Hail.", "7", "x"], ["Hail.", "70", "x"]]
    assert [row[1] for row in found_in(corpus(write(tmp_path / "a.csv", LONG[:3], rows)))] == [
        "7",
        "Al",
        "7",
        "70",
        "Al",
    ]


def test_a_files_unicode_form_changes_neither_its_split_nor_its_text(tmp_path):
    rows = [[f"Le café numéro {i}", who, "été"] for i in range(40) for who in ("Zoë", "Al")]
    apart = [[unicodedata.normalize("NFD", cell) for cell in row] for row in rows]
    assert read(write(tmp_path / "a.csv", LONG[:3], apart)) == read(write(tmp_path / "b.csv", LONG[:3], rows))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Туман до полудня"),
        ("cp1256", "ضباب حتى الظهر"),
        ("cp1250", "Mgła aż do południa"),
        ("gbk", "中午有雾"),
    ],
)
def test_another_code_page_is_refused_with_a_sample_in_each(encoding, text, tmp_path):
    path = write(tmp_path / "a.csv", LONG[:3], [[text, "A", "x"]], encoding=encoding)
    assert read(path, encoding=encoding)[0][1] == text
    with pytest.raises(CapoError, match=f"(?s)line 2: not valid Unicode.*data.encoding.*{encoding}: '[^']*{text}"):
        corpus(path)


def test_what_excel_saves_in_western_europe_is_read_by_the_pasted_command(tmp_path):
    path = write(tmp_path / "it's a.csv", LONG[:3], [["The café was “shut”", "A", "x"]], encoding="cp1252")
    assert read(path, **pasted(path))[0][1] == "The café was “shut”"


def test_an_unknown_encoding_is_refused(tmp_path):
    with pytest.raises(CapoError, match=r"data\.encoding is 'cp12', which is no encoding"):
        corpus(tmp_path, encoding="cp12")


def test_livenli_shows_only_its_premise_and_hypothesis(public_data):
    found = corpus(public_data / "LiveNLI/livenli.csv")
    assert (found.task.input_names, found.task.labels) == (["premise", "hypothesis"], ("either", "false", "true"))
    assert len({(row[0], row[3]) for row in read(public_data / "LiveNLI/livenli.csv")}) == 1405
