"""Finds the files of a source, and hands each to the reader of its format."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from capo_jax import storage
from capo_jax.data.files import entries, names
from capo_jax.data.files.collection import Collection
from capo_jax.data.files.formats import records, sheets, text
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.layouts import lewidi, potato, qualtrics, varierr
from capo_jax.data.files.layouts.table import layout_of
from capo_jax.data.files.options import BY_FILE, ReadOptions
from capo_jax.data.files.refusals import with_command
from capo_jax.data.files.roles import columns, wide
from capo_jax.data.files.splits import split_in, without_split
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError

SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")

_METADATA = re.compile(r"(.*_)?(annotators?|raters?|workers?)_(meta|metadata|info)|annotators|raters|workers|metadata")


class File(NamedTuple):
    path: epath.Path
    split: str = ""  # Of its rows that give none.
    is_metadata: bool = False
    author: str = ""  # Of its rows, if it has no column of annotators.
    source: str = ""  # The file or folder that the user gave.


def find_files(source: str, options: ReadOptions) -> list[File]:
    root = epath.Path(source) if storage.is_remote(source) else epath.Path(source).expanduser()
    files = _in_folder(root) if root.is_dir() else [File(root, author=root.stem)]
    if all(file.is_metadata for file in files):
        raise CapoError(f"The folder {source} has no annotation file ({', '.join(SUFFIXES)}).")
    if len({file.author for file in files if not file.is_metadata}) < 2 and options.annotator_column != BY_FILE:
        files = [file._replace(author="") for file in files]
    if options.metadata:
        given = storage.absolute(options.metadata)
        files = [*(file for file in files if storage.absolute(file.path) != given), File(given, is_metadata=True)]
    for path, *_ in files:
        if not path.exists():
            raise CapoError(f"{path} does not exist.")
        if path.suffix.lower() not in (*SUFFIXES, ".txt"):
            raise CapoError(f"{path}: cannot read this kind of file. Save it as one of {', '.join(SUFFIXES)}.")
        text.check_size(path, path.stat().length)
    return [file._replace(source=source) for file in files]


def _in_folder(root: epath.Path) -> list[File]:
    """A file's name or its subfolder's tells its split, and the rest of its name may be its annotator."""
    inside = sorted(root.iterdir())
    users = [sub for sub in inside if sub.is_dir() and (sub / potato.USER_FILE).exists()]
    if users:  # Potato's file beside them holds the same annotations.
        return [File(sub / potato.USER_FILE, author=names.composed(sub.name)) for sub in users]
    named = [(path, split_in(path.stem)) for path in inside]
    named += [(path, split) for sub, split in named if split and sub.is_dir() for path in sorted(sub.iterdir())]
    return [
        File(path, split, bool(_METADATA.fullmatch(names.normal(path.stem))), names.composed(without_split(path.stem)))
        for path, split in named
        if path.suffix.lower() in SUFFIXES and not path.name.startswith((".", "~$")) and not path.is_dir()
    ]


def collect(files: Sequence[File], options: ReadOptions, corrected_task: Task | None = None) -> Collection:
    with with_command("" if corrected_task else files[0].source, options):
        return _collected(files, Collection(options, corrected_task))


def _collected(files: Sequence[File], into: Collection) -> Collection:
    options, unlabelled = into.options, []
    for file in files:
        found = _read(file, options)
        if options.label_column and any(t.layout and not _has_label(t, options.label_column) for t in found):
            found = _read(file, options, tools=False)  # The settings name the file's own fields.
        usable = [table for table in found if table.layout or columns.holds_annotations(list(table.columns), options)]
        for table in found:
            if table.layout == varierr.LAYOUT.name:
                table.roles |= {"status": "validity"} if options.validated_only else {}
                into.task = None if options.input_columns or options.label_column else varierr.TASK
            is_beside = bool(usable) and all(table is not each for each in usable)
            if file.is_metadata or (is_beside and _METADATA.fullmatch(names.normal(table.hint))):
                entries.add_metadata(into, table)
            elif is_beside:
                into.skip(table.name.__str__, "in a sheet or list with no annotator and label", len(table.numbers))
            elif not usable and names.usual(table.columns, "item") and not names.usual(table.columns, "label"):
                unlabelled.append((table, file))
            elif not usable and len(found) > 1:  # A sheet, or a list, for each annotator.
                entries.add_table(into, table, split_in(table.hint) or file.split, without_split(table.hint))
            else:
                entries.add_table(into, table, (len(usable) > 1 and split_in(table.hint)) or file.split, file.author)
    if into.textless and not unlabelled:
        raise CapoError(
            f"{into.textless[0]}: no column holds the items' text. Name it with data.input_columns, "
            "or give a folder that also has the file of items, with their ids."
        )
    for table, file in unlabelled:
        if into.textless:
            entries.add_items(into, table, file.split)
        else:
            entries.add_table(into, table, file.split, file.author)
    if options.validated_only and varierr.LAYOUT.name not in into.layouts.values():
        raise CapoError("data.validated_only needs the validity judgements of the original varierr.json.")
    return into


def _has_label(table: Table, name: str) -> bool:
    """Also as the name that one-hot columns share."""
    return bool(names.find(table.columns, name)) or any(column.startswith(name) for column in table.answers)


def _read(file: File, options: ReadOptions, tools: bool = True) -> list[Table]:
    def is_header(cells: Sequence[str]) -> int:
        if file.is_metadata:
            return bool(entries.trait_key(list(cells)))
        if layout_of(dict.fromkeys(map(str.strip, cells), "")):
            return len(cells) + 1
        known = {name for role in names.USUAL_NAMES for name in options.columns(cells, role)}
        known |= {*filter(names.is_usual_input, cells), *(names.find(cells, n) for n in options.input_columns)}
        count = len(known - {""}) + len(wide.labelled(cells, options.label_column))
        return count if count > 1 else 0  # A row of data can hold one such word, as Ann1 is.

    def of_records(name: str, numbered: records.Numbered, unit: str) -> Table:
        first = list(itertools.islice(numbered := iter(numbered), 1))
        layout = layout_of(first[0][1]) if first and tools else None
        numbered = itertools.chain(first, numbered)
        return layout.table(name, numbered, unit) if layout else records.table_of(name, numbered, unit, options)

    def of_sheet(sheet: Table) -> Table:
        if not (tools and sheet.numbers and (layout := layout_of(dict.fromkeys(sheet.columns, "")))):
            return qualtrics.without_headers(sheet, options)
        table = layout.table(sheet.name, sheet.records(), sheet.unit)
        return dataclasses.replace(table, hint=sheet.hint, empty_rows=sheet.empty_rows)

    path, suffix = file.path, file.path.suffix.lower()
    if suffix == ".parquet":
        return [records.read_parquet(path, of_records)]
    if suffix == ".xlsx":
        return list(map(of_sheet, sheets.read_workbook(path, is_header)))
    content = text.read_text(path, options.encoding)
    if "json" not in suffix:
        return [of_sheet(sheets.read_delimited(content, path, is_header))]

    if not content.strip():
        raise CapoError(f"{path} is empty.")
    if text.is_json_lines(content) or (suffix != ".json" and not re.match(r"\s*\[", content)):
        return [of_records(str(path), records.json_lines(content, path), "line")]
    value = text.parse_json(content, path)
    del content
    if tools and isinstance(value, dict) and lewidi.LAYOUT.recognises(next(iter(value.values()), {})):
        given = {"split": file.split} if file.split else {}
        entries_by_id = (each | {"id": key} | given if isinstance(each, dict) else each for key, each in value.items())
        return [lewidi.LAYOUT.table(str(path), enumerate(entries_by_id, start=1), "record")]
    return records.tables_of_json([value] if layout_of(value) else value, path, of_records)
