"""Annotations, and annotators' traits, from the rows of a table."""

import functools
import re

from capo_jax.data.corpus import Annotation
from capo_jax.data.files import names
from capo_jax.data.files.collection import Collection, Place
from capo_jax.data.files.corrections import Corrections
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.files.roles import columns
from capo_jax.data.files.roles.inputs import ANSWER, CATEGORY, INPUT, TEXT, TRAIT
from capo_jax.errors import CapoError

_ANSWER = ("annotator", "label", "explanation")


def add_table(into: Collection, table: Table, split: str, author: str = "") -> None:
    """`split` and `author` are for rows that give none. With no item column, an item is known by its text."""
    into.skip(lambda: table.name, "with nothing in them", table.empty_rows)
    if not table.numbers:
        return
    if table.layout and table.answers and not any(any(table.columns[name]) for name in table.answers):
        into.skip(lambda: table.name, "with no label", len(table.numbers))  # As by a member who did no work.
        return
    corrections = Corrections(into, table)
    roles, blank = columns.Roles(table, into.options, author), [""] * len(table.numbers)
    inputs = _record_roles(into, table, roles)
    cells = {role: table.columns.get(roles.single.get(role, ""), blank) for role in (*names.USUAL_NAMES, "status")}
    wide = {name: [table.columns.get(own.get(role, ""), blank) for role in _ANSWER] for name, own in roles.wide.items()}

    for row in range(len(table.numbers)):
        place, own = functools.partial(table.place, row), {name: column[row] for name, column in inputs.items()}
        if (status := cells["status"][row].casefold()) in columns.WITHDRAWN:
            into.skip(place, f"marked as {status}")
            continue
        if not into.corrected_task and corrections.is_model_written(row):
            into.skip(place, "that a model wrote and the person only accepted")
            continue
        if not (item_id := cells["item"][row] if "item" in roles.single else into.id_of(own)):
            into.skip(place, "with no item id")
            continue
        annotations, when = into.item(place, cells["split"][row] or split, item_id, own), cells["round"][row]
        if wide:  # An annotator's empty cells mean that they did not see the item.
            given = [
                Annotation(name if who is blank else who[row], labels[row], texts[row], when)
                for name, (who, labels, texts) in wide.items()
                if labels[row] or texts[row]
            ]
        else:
            answer = (cells[role][row] for role in _ANSWER)
            given = [Annotation._make((*answer, when, _intensity(cells["intensity"][row], place)))]
            given += corrections.beside(row, given[0]) if into.corrected_task else ()
        for annotation in given:
            into.add(place, annotations, annotation)
        if not given:
            into.skip(place, "with no label")
    _add_traits(into, cells["annotator"], {name: table.columns[name] for name in roles.of_kind(TRAIT)})


def add_items(into: Collection, table: Table, split: str) -> None:
    """From a table with a row for each item, for annotations that come without their text."""
    roles = columns.Roles(table, ReadOptions(input_columns=into.options.input_columns), are_items=True)
    inputs = _record_roles(into, table, roles)
    for row, item_id in enumerate(table.columns[roles.single["item"]]):
        into.item(functools.partial(table.place, row), split, item_id, {n: own[row] for n, own in inputs.items()})


def _record_roles(into: Collection, table: Table, roles: columns.Roles) -> dict[str, list[str]]:
    """Returns the inputs, by their names in the prompt."""
    if not roles.of_kind(INPUT):
        into.textless.append(table.name)
    described = roles.described()
    into.columns[table.name] = {name: described[name] for name in table.columns}
    into.layouts |= {table.name: table.layout} if table.layout else {}
    into.left_out |= {name: kind for name, kind in roles.others.items() if kind in (ANSWER, CATEGORY, TEXT)}
    return {_input_name(into, name): table.columns[name] for name in roles.of_kind(INPUT)}


def add_metadata(into: Collection, table: Table) -> None:
    """From a table with a row for each annotator."""
    found = trait_key(list(table.columns))
    if not found:
        raise CapoError(f"{table.name}: annotator metadata needs a column called annotator or id.")
    traits = {name: column for name, column in table.columns.items() if name != found}
    into.columns[table.name] = {found: "annotator", **dict.fromkeys(traits, TRAIT)}
    _add_traits(into, table.columns[found], traits)


def trait_key(header: list[str]) -> str:
    """The column that names the annotator in a table of metadata."""
    ids = [name for name in header if names.normal(name) in ("id", "name")]
    return next(iter(names.usual(header, "annotator") + ids), "")


def _intensity(cell: str, place: Place) -> str:
    if cell and not re.fullmatch(r"\d{1,15}([.,]\d+)?", cell, re.A):
        raise CapoError(f"{place()}: the intensity {cell[:40]!r} is not a number of 0 or more.")
    return cell.replace(",", ".")


def _add_traits(into: Collection, annotators: list[str], traits: dict[str, list[str]]) -> None:
    for name, column in traits.items():
        for annotator, value in dict(pair for pair in zip(annotators, column, strict=True) if all(pair)).items():
            into.traits[annotator][name] = value


def _input_name(into: Collection, column: str) -> str:
    """As the first file spelt it, and without braces, which a template could not hold."""
    name = next((name for name in into.input_names if name.casefold() == column.casefold()), column)
    name = name if into.options.input_columns else names.without_prefix(name)
    return into.input_names.setdefault(column, name.replace("{", "(").replace("}", ")"))
