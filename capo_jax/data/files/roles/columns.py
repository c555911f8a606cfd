"""What each column of a table is for: as the config says, or else its tool, or else its name.

Cells give no column a role. They only show when a reading is in doubt, and what its refusal should suggest.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from capo_jax.data.files import names
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.names import USUAL_NAMES
from capo_jax.data.files.options import BY_FILE, BY_INPUTS, NO_COLUMN, ReadOptions
from capo_jax.data.files.refusals import Unclear
from capo_jax.data.files.roles import cells, inputs, lists, one_hot, wide
from capo_jax.data.files.roles.contents import Contents
from capo_jax.data.files.roles.wide import People
from capo_jax.data.files.splits import SPLIT_NAMES
from capo_jax.errors import CapoError

WITHDRAWN = {"rejected", "discarded", "cancelled", "canceled", "skipped", "draft", "tainted", "unvalidated"}

_WORK_STATUS = re.compile(r"(.*_)?(assignment|annotation|response|submission|work)_?status")
_WEAK_LABELS = ("score", "answer", "class")  # As often the name of something else.
_NAME_ANNOTATOR = "Name it with data.annotator_column, or give a folder with a file for each annotator"
_NO_LABEL = "no label column. Name it with data.label_column, or list the columns that mark each label in data.labels"


def holds_annotations(header: Sequence[str], options: ReadOptions) -> bool:
    if options.columns(header, "annotator"):
        return bool(options.columns(header, "label"))
    return len(wide.labelled(header, options.label_column)) > 1


class Roles:
    """Column names as typed. Lists and one-hot columns are rewritten in the table.

    After a doubt it goes on with its guess, so that one refusal has all the keys.

    Attributes:
        single: By role. In a wide table it has no annotator, label or explanation.
        wide: By annotator, their label column and their explanation column, if any.
        others: What each remaining column was taken for: an input, a trait, or why it is ignored.
    """

    def __init__(self, table: Table, options: ReadOptions, author: str = "", are_items: bool = False) -> None:
        """`author` made the table's annotations if it names no one."""
        self.table, self.options = table, options
        self.single = {role: name for role, name in table.roles.items() if role == "status"}
        self.wide: People = {}
        self.others = {self._named("input_columns", name): inputs.INPUT for name in options.input_columns}
        self._doubts: list[str] = []
        self._guesses: dict[str, Any] = {}
        for role in sorted(USUAL_NAMES, key=lambda role: not options.column(role)):
            if column := self._declared(role):
                self.single[role] = column
        if not are_items:
            self._find_people(author)
        if not (are_items or self.wide):
            self._find_answers()
        self._find_inputs()
        if self._doubts:
            raise Unclear(f"{table.name}: {'; '.join(self._doubts)}. {table.samples()}", **self._guesses)

    def of_kind(self, kind: str) -> list[str]:
        return [name for name, taken in self.others.items() if taken == kind]

    def described(self) -> dict[str, str]:
        each = {column: f"{role} of {name}" for name, own in self.wide.items() for role, column in own.items()}
        others = {n: k if k in (inputs.INPUT, inputs.TRAIT) else f"ignored: {k}" for n, k in self.others.items()}
        return {column: role for role, column in self.single.items()} | each | others

    def _find_people(self, author: str) -> None:
        table, single = self.table, self.single
        if "annotator" in single:
            lists.unzip(table, single)
            return
        by_file, contents = self.options.annotator_column == BY_FILE, self._contents()
        people = {} if by_file or table.layout else wide.find_people(table, self.options)
        people = people if len(people) > 1 or (author and "label" not in single) else {}
        doubt = people and not self.options.label_column and wide.doubt(table, people, contents, "round" in single)
        if people and not doubt:
            self._take_wide(people)
            return
        likely = [name for name in self._free() if contents.could_be_annotator(name, author)]
        if by_file or (author and not likely):
            single["annotator"], table.columns[BY_FILE] = BY_FILE, [author] * len(table.numbers)
        elif likely:
            likely.sort(key=lambda name: (not names.is_about_person(name), -len(set(table.columns[name]))))
            self._guess("annotator", likely[0], f"no annotator column. {_NAME_ANNOTATOR}")
        elif not doubt and (field := wide.likely_label(table, self._free())):
            self._guess("label", field, f"no annotator column, though several columns are called {field!r}")
            self._take_wide(wide.find_people(table, self.options))
        else:
            cause = doubt or wide.counts(table) or _NAME_ANNOTATOR
            raise CapoError(f"{table.name}: no annotator column. {cause}. {table.samples()}")

    def _take_wide(self, people: People) -> None:
        if "intensity" in self.single:
            raise CapoError(f"{self.table.name}: data.intensity_column needs a table with one annotation a row.")
        self.wide = people
        for role in ("label", "explanation"):
            self.single.pop(role, None)
        fields = wide.fields(self._free(), people)
        self.table.answers |= {name for own in fields.values() for name in own}
        if not (self.options.explanation_column or any("explanation" in own for own in people.values())):
            written = {field: [c for n in own for c in self.table.columns[n] if c] for field, own in fields.items()}
            if texts := [field for field, own in written.items() if cells.are_text(own, len(own))]:
                self._guess_explanation(texts[0])

    def _find_answers(self) -> None:
        table, single = self.table, self.single
        if "label" not in single:
            one_hot.fold(table, self.options)
            single |= {"label": column} if (column := self._declared("label")) else {}
        for role in (role for role in ("label", "explanation") if self.options.column(role) not in ("", NO_COLUMN)):
            single[role] = self._named(f"{role}_column", self.options.column(role))
        written = table.columns.get(single.get("explanation", ""), [])
        if not self.options.explanation_column and cells.are_masks(written):
            table.ignored[single.pop("explanation")] = "marks tokens"
        contents = self._contents()
        self._find_status(contents)
        answers = [name for name in self._free() if any(table.columns[name]) and not names.is_beside_the_point(name)]
        answers = [name for name in answers if name in table.answers or self._differs(name, contents)]
        texts = [name for name in answers if cells.are_text(table.columns[name], len(table.numbers))]
        self._find_label([name for name in answers if name not in texts], contents)
        if "explanation" not in single and not self.options.explanation_column:
            texts = [n for n in texts if table.layout or 4 * sum(map(bool, table.columns[n])) >= len(table.numbers)]
            if table.layout and len(texts) == 1:  # A form's only free text.
                single["explanation"] = texts[0]
            elif texts:
                self._guess_explanation(texts[0])

    def _differs(self, name: str, contents: Contents) -> bool:
        is_data = bool(self.table.layout and not self.table.mixed) or names.is_usual_input(name)
        if self.single["annotator"] == BY_FILE and not is_data:  # Nothing can differ within one person's file.
            return contents.has_inputs and contents.is_text(name)
        return not (is_data or contents.is_of_the_item(name) or contents.is_trait(name))

    def _find_label(self, choices: list[str], contents: Contents) -> None:
        table, label = self.table, self.single.get("label", "")
        choices.sort(key=lambda name: (len(some := cells.values(table.columns[name])) < 2, cells.hold_no_words(some)))
        if label:
            is_doubtful = not contents.varying(label) or names.normal(label) in _WEAK_LABELS
            rivals = [name for name in choices if 2 * len(set(table.columns[name])) <= max(len(table.numbers), 4)]
            if rivals and is_doubtful and not (self.options.label_column or table.layout):
                likely = label if contents.varying(label) else rivals[0]
                self._guess("label", likely, f"{label!r} and {rivals[0]!r} could each be the label")
        elif table.layout and choices:  # A form's only choice.
            self.single["label"] = self._only("label", choices)
        elif marks := one_hot.likely_labels(table, choices):
            self._doubts.append(_NO_LABEL)
            self._guesses["labels"], table.answers = marks, table.answers | set(marks)
        else:
            self._guess("label", "".join(choices[:1]), _NO_LABEL)

    def _find_status(self, contents: Contents) -> None:
        """The column that says whether an annotation was accepted. A plain "status" could be the item's own."""
        for name in (name for name in self._free(ignored=True) if names.normal(name).endswith("status")):
            is_of_work = _WORK_STATUS.fullmatch(names.normal(name)) or contents.varying(name)
            if is_of_work and WITHDRAWN & set(map(str.casefold, set(self.table.columns[name]))):
                self.single.setdefault("status", name)

    def _find_inputs(self) -> None:
        table = self.table
        for name in () if "split" in self.single or self.options.split_column else self._free():
            if (some := set(map(str.casefold, cells.values(table.columns[name])))) and some <= SPLIT_NAMES.keys():
                self._guess("split", name, f"{name!r} could be the split. If not, set data.split_column={NO_COLUMN}")
        contents, free = self._contents(), self._free(ignored=True)
        known = [] if self.others else inputs.declared(table, free)
        kinds = {name: inputs.kind_of(table, name, contents) for name in free if name not in known}
        if not self.others:
            known, doubt = inputs.choose(table, known, kinds, contents)
            item = self.single.get("item", "") if self.options.item_column else ""
            if item and not known and contents.is_text(item):
                known = [item]  # Named as the item, since nothing else is the same on its rows.
            elif doubt and (known or not (table.layout and "item" in self.single)):  # Or a file of items has them.
                self._doubts.append(doubt)
                self._guesses |= {"input_columns": tuple(known)} if known else {}
        self.others |= dict.fromkeys(known, inputs.INPUT) | {n: kind for n, kind in kinds.items() if n not in known}

    def _declared(self, role: str) -> str:
        table, given = self.table, self.options.column(role)
        if given and (role in ("label", "explanation") or given in (BY_INPUTS, BY_FILE, NO_COLUMN)):
            return names.find(table.columns, given)  # It may be part of several columns' names.
        if given:
            return self._named(f"{role}_column", given)
        if role in table.roles:
            return table.roles[role]
        free = self._free(ignored=True)
        if table.layout and role in ("label", "explanation") and (table.answers or not table.mixed):
            asked = [name for name in free if name in table.answers and any(table.columns[name])]
            found = [name for name in asked if names.usual([name.split(".")[-1]], role)]
            return found[0] if len(found) == 1 else ""
        if role == "item" and not any(map(names.is_usual_input, table.columns)):  # Then "item" may be the text itself.
            free = [n for n in free if names.normal(n) != "item" or " " not in "".join(table.columns[n][:100])]
        found = names.usual(free, role)
        if role == "annotator" and found:  # One that tells more people apart could be the true one.
            count = max(len(set(table.columns[found[0]])), 2)
            others = names.usual([name for name in free if name not in found], role)
            found = [name for name in others if len(set(table.columns[name])) > count] + found
        return self._only(role, found[:1] if role == "round" else found)

    def _only(self, role: str, found: Sequence[str]) -> str:
        if len(found) > 1:
            self._guess(role, found[0], f"{found[0]!r} and {found[1]!r} could each be the {role}")
        return "".join(found[:1])

    def _guess(self, role: str, name: str, doubt: str) -> None:
        self._doubts.append(doubt)
        if name:
            self._guesses[f"{role}_column"] = self.single[role] = name
            self.options = dataclasses.replace(self.options, **self._guesses)

    def _guess_explanation(self, name: str) -> None:
        way_out = f"To train on labels alone, set data.explanation_column={NO_COLUMN}"
        self._guess("explanation", name, f"{name!r} could be the explanation. {way_out}")

    def _named(self, key: str, name: str) -> str:
        if not (found := names.find(self.table.columns, name)):
            raise CapoError(f"{self.table.name}: data.{key} names {name!r}, which is not there. {self.table.samples()}")
        return found

    def _free(self, ignored: bool = False) -> list[str]:
        taken = self.described().keys() | (() if ignored else self.table.ignored)
        return [name for name in self.table.columns if name not in taken]

    def _contents(self) -> Contents:
        known = self.of_kind(inputs.INPUT) or inputs.declared(self.table, self._free())
        return Contents(self.table, self.single, known, bool(self.wide))
