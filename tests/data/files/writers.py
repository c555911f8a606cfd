"""Synthetic annotations, and each way of saving them."""

import csv
import json
import shlex

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from capo_jax.data.corpus import SPLITS
from capo_jax.data.files import reading
from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError
from capo_jax.settings.config import parse_override

HEADER = ["item", "text", "annotator", "label", "explanation", "split"]
CLEAN = [
    ["007", "The café, they said; was “shut”", "Ann1", "neutral", "NA", "train"],
    ["007", "The café, they said; was “shut”", "Ann2", "positive", 'A "first" line\nand a second', "train"],
    ["7", "None", "Ann1", "negative", "=1+1", "dev"],
    ["7", "None", "Ann2", "neutral", "{braces} \\ stay", "dev"],
]
TEXTS = [f"The {thing} will reach the coast by noon." for thing in ("fog", "gale", "hail", "rain")]
PEOPLE = ["al", "bo", "cy"]
STUDY = [
    (text, who, "tense" if (i + 1) * (j + 1) % 4 > 1 else "calm", f"To {who}, {text.split()[1]} means that much.")
    for i, text in enumerate(TEXTS)
    for j, who in enumerate(PEOPLE)
]


def write(path, header, rows, separator=None, encoding="utf-8", newline="\n"):
    records = [dict(zip(header, row, strict=False)) for row in rows]
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding=encoding, newline=newline) as file:
            separator = separator or {".csv": ",", ".tsv": "\t"}[path.suffix]
            csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [header, *rows]:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        lines = [records] if path.suffix == ".json" else records
        path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding)
    return path


def widened(rows):
    names, items = sorted({row[2] for row in rows}), {}
    for item, text, name, label, explanation, split in rows:
        items.setdefault((item, text, split), {})[name] = [label, explanation]
    header = ["item", "text", "split", *(f"{name}_{part}" for name in names for part in ("label", "explanation"))]
    return header, [[*key, *(cell for name in names for cell in own.get(name, ["", ""]))] for key, own in items.items()]


def corpus(path, **options):
    """Read as `load_corpus` reads, but not through TFDS and its cache."""
    options = ReadOptions(**options)
    return reading.collect(reading.find_files(str(path), options), options).corpus(str(path))


def pasted(path, cause=None, **options):
    """The keys of the command that ends the file's refusal, as a shell and the command line would take them."""
    with pytest.raises(CapoError, match=cause) as raised:
        corpus(path, **options)
    words = shlex.split(str(raised.value).splitlines()[-1])
    assert words[:4] == ["capo", "data", "check", str(path)], raised.value
    flags = (word.removeprefix("--config.").split("=", 1) for word in words[4:])
    return {key.removeprefix("data."): parse_override(key, text) for key, text in flags}


def as_rows(found):
    return [
        [item.id, *item.inputs.values(), a.annotator, a.label, a.explanation, split]
        for split in SPLITS
        for item in found.splits[split]
        for a in item.annotations
    ]


def read(path, **options):
    return as_rows(corpus(path, **options))


def found_in(found):
    """As the rows of STUDY."""
    return sorted(tuple(row[1:-1]) for row in as_rows(found))
