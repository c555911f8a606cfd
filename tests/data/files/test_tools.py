"""One synthetic study, as each annotation tool exports it."""

import json

import pytest

from capo_jax.errors import CapoError
from tests.data.files.writers import PEOPLE, STUDY, TEXTS, corpus, found_in, pasted, write

BY_TEXT = {text: [row[1:] for row in STUDY if row[0] == text] for text in TEXTS}


def save(path, records):
    if path.suffix in (".csv", ".tsv"):
        header = list(dict.fromkeys(key for record in records for key in record))
        return write(path, header, [[record.get(key, "") for key in header] for record in records])
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path


def label_studio(folder):
    def annotation(who, label, why, cancelled=False):
        results = [("mood", {"choices": [label]}), ("because", {"text": [why]})]
        results += [("cue", {"start": 0, "end": 3, "text": "The", "labels": ["Cue"]})]
        return {
            "completed_by": {"id": 5, "email": who},
            "was_cancelled": cancelled,
            "result": [{"from_name": name, "value": value} for name, value in results] + [{"type": "relation"}],
        }

    tasks = [
        {
            "id": index,
            "data": {"text": text, "label": "calm"},
            "annotations": [*(annotation(*each) for each in own), annotation("di", "calm", "", cancelled=True)],
            "predictions": [{"result": []}],
        }
        for index, (text, own) in enumerate(BY_TEXT.items())
    ]
    return save(
        folder / "a.json", [{"id": 99, "data": {"text": "Not begun."}, "annotations": [], "project": 1}, *tasks]
    )


def label_studio_flat(folder, name, own_ids=False):
    records = [
        {"annotation_id": index, "annotator": who, "because": why, "id": index if own_ids else TEXTS.index(text)}
        | {"lead_time": 2.5, "mood": label, "text": text, "updated_at": "2024-05-01T10:00:00Z"}
        for index, (text, who, label, why) in enumerate(STUDY)
    ]
    return save(folder / name, records)


def argilla(folder):
    records = [
        {
            "id": str(index),
            "fields": {"text": text},
            "metadata": {"batch": f"wave {index}"},
            "suggestions": {"mood": {"value": "calm", "agent": "a model"}},
            "responses": {
                "because": [{"value": why, "user_id": who} for who, _, why in own],
                "mood": [{"value": label, "user_id": who} for who, label, _ in reversed(own)],
            },
            "status": "pending",
        }
        for index, (text, own) in enumerate(BY_TEXT.items())
    ]
    return save(folder / "a.json", records)


def argilla_flat(folder, name):
    records = [
        {"id": index, "status": "completed", "text": text, "mood.suggestion": own[0][1]}
        | {"mood.responses": ["calm", *(label for _, label, _ in own)], "mood.responses.users": ["di", *PEOPLE]}
        | {"mood.responses.status": ["discarded", *["submitted"] * 3]}
        | {"because.responses": [why for *_, why in own], "because.responses.users": PEOPLE}
        for index, (text, own) in enumerate(BY_TEXT.items())
    ]
    return save(folder / name, records)


def prodigy(folder):
    options = [{"id": label, "text": label.title()} for label in ("calm", "tense")]
    records = [
        {"text": text, "_input_hash": 1, "options": options, "accept": [label], "because": why, "_session_id": who}
        | {"answer": "ignore" if who == "di" else "accept", "meta": {"source": text[:9]}, "config": {"style": "single"}}
        for text, who, label, why in [*STUDY, (TEXTS[0], "di", "calm", "")]
    ]
    return save(folder / "a.jsonl", records)


def doccano(folder, suffix):
    for person in [*PEOPLE, "admin"]:
        own = {text: (label, why) for text, who, label, why in STUDY if who == person}
        cell = "#".join if suffix == ".csv" else list
        records = [
            {"id": index, "text": text, "label": cell(own.get(text, ())[:1]), "Comments": cell(own.get(text, ())[1:])}
            for index, text in enumerate(TEXTS)
        ]
        save(folder / f"{person}{suffix}", records)
    return folder


def mturk(folder, answers):
    records = [
        {"HITId": f"H{TEXTS.index(text)}X", "Title": "Read a forecast", "Reward": "$0.05", "WorkerId": who}
        | {"AssignmentStatus": "Rejected" if who == "di" else "Submitted", "SubmitTime": "Tue May 07 09:00:00 PDT 2024"}
        | {"Input.text": text, "Input.gold": "calm", **answers(label, why), "Reject": "careless" * (who == "ed")}
        for text, who, label, why in [*STUDY, (TEXTS[0], "di", "calm", "x"), (TEXTS[0], "ed", "calm", "x")]
    ]
    return save(folder / "a.csv", records)


def crowd_form(label, why):
    mood = {each: each == label for each in ("calm", "tense")}
    return {"Answer.taskAnswers": json.dumps([{"mood": mood, "because": why, "feedback": f"I like it when {why}"}])}


def potato(folder):
    records = [
        {"user": who, "instance_id": TEXTS.index(text), "displayed_text": text, "span_annotation:::cue": []}
        | {f"mood:::{label}": {"calm": "1.0", "tense": "0"}[label], "because:::text_box": why}
        for text, who, label, why in STUDY
    ]
    return save(folder / "annotated_instances.tsv", records)


def potato_folders(folder):
    for person in PEOPLE:
        records = [
            {"id": TEXTS.index(text), "displayed_text": text, "span_annotations": [], "behavioral_data": {}}
            | {"label_annotations": {"mood": {label: label}, "because": {"text_box": why}}}
            for text, who, label, why in STUDY
            if who == person
        ]
        save(folder / person / "annotated_instances.jsonl", records)
    return potato(folder).parent


def potato_2(folder):
    records = [
        {"instance_id": TEXTS.index(text), "user_id": who, f"mood.{label}": label, "because.text_box": why}
        for text, who, label, why in STUDY
    ]
    save(folder / "annotations.csv", records)
    return save(folder / "items.jsonl", [{"id": index, "text": text} for index, text in enumerate(TEXTS)]).parent


def file_each(folder):
    for person in PEOPLE:
        rows = [[text, label, why] for text, who, label, why in STUDY if who == person]
        write(folder / f"{person}_train.xlsx", ["text", "label", "reason"], rows)
    return folder


def list_each(folder):
    lists = {name: [{"text": t, "label": x, "reason": r} for t, who, x, r in STUDY if who == name] for name in PEOPLE}
    return save(folder / "a.json", lists)


def keyed(folder):
    records = [
        {"forecast": text, "ground_truth": "Quiet", "source_model": f"model-{index % 2}"}
        | {"annotators": {who: {"label": label, "reason": why, "topic": "sea"} for who, label, why in own}}
        for index, (text, own) in enumerate(BY_TEXT.items())
    ]
    return save(folder / "a.jsonl", records)


def parallel(folder, name, cell=list):
    records = [
        {"text": text, "worker_ids": cell(PEOPLE), "annotations": cell([label for _, label, _ in own])}
        | {"reasons": [why for *_, why in own]}
        for text, own in BY_TEXT.items()
    ]
    return save(folder / name, records)


def one_hot(folder, prefix):
    records = [
        {"text": text, "rater": who, "reason": why} | {prefix + each: int(each == label) for each in ("calm", "tense")}
        for text, who, label, why in STUDY
    ]
    return save(folder / "a.csv", records)


def slots(folder):
    records = [
        {"text": text}
        | {
            f"{field}_{slot}": cell
            for slot in range(3)
            for field, cell in zip(("worker", "label", "reason"), own[(slot + index) % 3], strict=True)
        }
        for index, (text, own) in enumerate(BY_TEXT.items())
    ]
    return save(folder / "a.csv", records)


EXPORTS = {
    "Label Studio JSON": label_studio,
    "Label Studio JSON-MIN": lambda folder: label_studio_flat(folder, "a.json"),
    "Label Studio CSV": lambda folder: label_studio_flat(folder, "a.csv"),
    "Label Studio with a task for each annotator": lambda folder: label_studio_flat(folder, "a.csv", own_ids=True),
    "Argilla": argilla,
    "Argilla flattened": lambda folder: argilla_flat(folder, "a.jsonl"),
    "Argilla flattened into CSV": lambda folder: argilla_flat(folder, "a.csv"),
    "Prodigy": prodigy,
    "doccano JSON Lines": lambda folder: doccano(folder, ".jsonl"),
    "doccano CSV": lambda folder: doccano(folder, ".csv"),
    "MTurk": lambda folder: mturk(folder, lambda label, why: {"Answer.mood": label, "Answer.because": why}),
    "MTurk with a crowd form": lambda folder: mturk(folder, crowd_form),
    "Potato TSV": potato,
    "Potato with a folder each": potato_folders,
    "Potato 2 beside its items": potato_2,
    "a file each": file_each,
    "a list each": list_each,
    "annotators as keys": keyed,
    "parallel lists": lambda folder: parallel(folder, "a.jsonl"),
    "parallel lists in cells": lambda folder: parallel(folder, "a.csv"),
    "parallel lists with commas": lambda folder: parallel(folder, "a.csv", ", ".join),
    "one-hot": lambda folder: one_hot(folder, ""),
    "one-hot with a prefix": lambda folder: one_hot(folder, "label_"),
    "slots that different people fill": slots,
}


KEYS_NEEDED = {
    "Label Studio with a task for each annotator": {"item_column": "inputs"},
    "one-hot": {"labels": ("calm", "tense")},
}


@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_gives_the_study(export, tmp_path):
    path, keys = EXPORTS[export](tmp_path), KEYS_NEEDED.get(export, {})
    assert not keys or pasted(path) == keys
    found = corpus(path, **keys)
    assert found_in(found) == STUDY
    assert sum(map(len, found.splits.values())) == len(TEXTS)


def test_withdrawn_work_is_counted(tmp_path):
    assert corpus(mturk(tmp_path, crowd_form)).notes["skipped"] == {"marked as rejected": 2}
    assert corpus(label_studio(tmp_path)).notes["skipped"] == {"marked as cancelled": len(TEXTS)}


def test_the_tools_own_names_work_as_settings(tmp_path):
    path = mturk(tmp_path, lambda label, why: {"Answer.mood": label, "Answer.wind": "yes", "Answer.because": why})
    assert pasted(path, "'Answer.mood' and 'Answer.wind' could each be the label") == {"label_column": "Answer.mood"}
    assert corpus(path, label_column="Answer.mood").task.template == "Text: {text}"
    found = corpus(path, label_column="Answer.mood", item_column="HITId", input_columns=("Input.text",))
    assert (found_in(found), found.task.input_names) == (STUDY, ["Input.text"])


def test_prodigy_asks_a_text_several_questions(tmp_path):
    records = [
        {"id": 1, "text": "Fog.", "label": question, "answer": answer, "_task_hash": 1, "_annotator_id": who}
        for question, who, answer in [("WET", "A", "accept"), ("WET", "B", "reject"), ("HOT", "A", "reject")]
    ]
    assert found_in(corpus(save(tmp_path / "a.jsonl", records))) == [
        ("Fog.", "HOT", "A", "reject", ""),
        ("Fog.", "WET", "A", "accept", ""),
        ("Fog.", "WET", "B", "reject", ""),
    ]


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
@pytest.mark.parametrize(
    ("cells", "labels"),
    [([{"choices": ["x", "y"]}, "y"], ["x", "y", "y"]), ([[{"rating": 4}], [{"rating": 2}]], ["4", "2"])],
)
def test_label_studio_writes_ratings_and_several_choices_as_json(name, cells, labels, tmp_path):
    cells = [json.dumps(cell) if name == "a.csv" and cell != "y" else cell for cell in cells]
    records = [{"id": 1, "annotation_id": n, "annotator": n, "text": "Fog.", "mood": c} for n, c in enumerate(cells)]
    assert [row[2] for row in found_in(corpus(save(tmp_path / name, records)))] == labels


def test_numbered_annotators_with_fields_of_their_own(tmp_path):
    records = [
        {"forecast": text} | {f"rater_{n}": {"guess": a[1], "confidence": n, "note": a[2]} for n, a in enumerate(own)}
        for text, own in BY_TEXT.items()
    ]
    renamed = [(text, f"rater_{PEOPLE.index(who)}", *rest) for text, who, *rest in STUDY]
    path = save(tmp_path / "a.json", records)
    assert pasted(path) == {"label_column": "guess", "explanation_column": "note"}
    assert found_in(corpus(path, **pasted(path))) == renamed


def test_a_broken_record_is_named(tmp_path):
    records = [{"id": 1, "data": {"text": "Fog."}, "annotations": [{"result": []}]}]
    with pytest.raises(CapoError, match="record 1: not a record of Label Studio: it has no 'completed_by'"):
        corpus(save(tmp_path / "a.json", records))
