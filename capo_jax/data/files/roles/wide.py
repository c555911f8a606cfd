"""Wide tables: a row for each item, and columns for each annotator, such as Ann1_label or annotator_1.guess."""

import collections
import itertools
import re
from collections.abc import Iterable, Sequence

from capo_jax.data.files import names
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.files.roles import cells, one_hot
from capo_jax.data.files.roles.contents import Contents

People = dict[str, dict[str, str]]  # By annotator, the column of each role.

_COUNTS = re.compile(r"(.*_)?(counts?|counter|dist|distribution|probs|probabilities|votes)(_.*)?")
_NOT_A_PERSON = re.compile(
    rf"golden|true|final|hard|soft|pred|correct|mean|n|num|model|old|original|previous|auto|gold(_.*)?|{_COUNTS.pattern}"
    r"|(.*_)?(majority|truth|consensus|predicted|prediction|aggregated?|adjudicated)(_.*)?"
)
_NUMBERED = re.compile(rf"{names.PERSON}[\W_]*\d+", re.I)
_SLOT = re.compile(rf"{names.PERSON}[\W_]*(id|name)?[\W_]*(\d+)[\W_]*(id|name)?", re.I)
_LONGEST_NAME = 200


def find_people(table: Table, options: ReadOptions) -> People:
    """`data.label_column` and `data.explanation_column` name the part that their columns' names share."""
    header = list(table.columns)
    people = _with_slots(table, labelled(header, options.label_column))
    texts = _columns_of(header, "explanation", options.explanation_column)
    texts = {name.casefold(): column for name, column in texts.items()}
    for name, own in people.items():
        if column := texts.get(name.casefold()):
            own["explanation"] = column
    return people


def labelled(header: Sequence[str], word: str) -> People:
    return {name: {"label": column} for name, column in _columns_of(header, "label", word).items()}


def fields(columns: Iterable[str], people: Iterable[str]) -> dict[str, list[str]]:
    """Columns that begin or end with an annotator's name, by the rest of theirs."""
    known, found = set(map(names.normal, people)), collections.defaultdict(list)
    for column in (column for column in columns if len(column) < _LONGEST_NAME):
        for gap in re.finditer(r"[\W_]+", column):
            start, end = column[: gap.start()], column[gap.end() :]
            field = end if names.normal(start) in known else start if names.normal(end) in known else ""
            if field and not names.is_usual_input(field):
                found[field].append(column)
                break
    return found


def likely_label(table: Table, free: Iterable[str]) -> str:
    """The ending that most columns of a few values share."""
    short = (name for name in free if not cells.are_text(table.columns[name], 2 * len(table.numbers)))
    endings = collections.Counter(names.words(name)[-1] for name in short if not names.is_beside_the_point(name))
    return next((word for word, _ in endings.most_common(1) if len(labelled(list(table.columns), word)) > 1), "")


def counts(table: Table) -> str:
    found = [name for name in table.columns if _COUNTS.fullmatch(names.normal(name))]
    return f"{found[0]!r} holds counts of labels, which do not say who gave which" if found else ""


def doubt(table: Table, people: People, contents: Contents, has_rounds: bool) -> str:
    """Why the columns may not be annotators, or nothing."""
    columns = [table.columns[own["label"]] for own in people.values()]
    others = {names.normal(name): name for name in table.columns if not _SLOT.fullmatch(name)}
    starts = (start for name in people for start in itertools.accumulate(names.words(name), "{}_{}".format))
    labelled_items = ([item for item, cell in zip(contents.items, own, strict=True) if cell] for own in columns)
    used = [set(map(str.casefold, cells.values(column))) for column in columns]
    labels = set().union(*used)
    reasons = {
        "they are named after the texts": any(contents.is_text(others[start]) for start in starts if start in others),
        "items are on several rows": not has_rounds
        and all(len(own) > 2 and 2 * len(set(own)) <= len(own) for own in labelled_items),
        "they have no label in common": min(len(used), *map(len, used)) > 1
        and sum(map(len, used)) == len(labels)
        and not cells.hold_no_words(labels),
        "each row marks just one of them": len(table.numbers) > 7 and one_hot.is_one_hot(columns, share=1),
    }
    if reason := next(filter(reasons.get, reasons), ""):
        name, own = next(iter(people.items()))
        shared = own["label"].replace(name, "").strip(" _.-()") or "label"
        return f"If columns such as {own['label']!r} are annotators, though {reason}, set data.label_column={shared}"
    return ""


def _columns_of(header: Sequence[str], role: str, word: str) -> dict[str, str]:
    """By annotator. One with two such columns, as in A_label and A_rating, gets the more usual."""
    found: dict[str, str] = {}
    for each in [re.escape(word)] if word else [f"{usual}s?" for usual in names.USUAL_NAMES[role][0].split()]:
        pattern = re.compile(rf"(.+?)[\W_]+{each}|{each}[\W_]+(.+?)\)?|{each}(\d+)", re.I)
        for column in (column for column in header if len(column) < _LONGEST_NAME):
            if match := pattern.fullmatch(column):
                found.setdefault(next(filter(None, match.groups())), column)
    if role == "label" and (not word or (word == "label" and not found)):
        found = {column: column for column in header if _NUMBERED.fullmatch(column)} | found
    order = {column: index for index, column in enumerate(header)}
    in_order = sorted(found.items(), key=lambda pair: order[pair[1]])
    return {name: column for name, column in in_order if not _NOT_A_PERSON.fullmatch(names.normal(name))}


def _with_slots(table: Table, people: People) -> People:
    """In worker_1 and label_1, the 1 is a place that different people take, and the first column says who."""
    slots = {match[2]: name for name in table.columns if (match := _SLOT.fullmatch(name))}
    for name, own in list(people.items()):
        column = slots.get("".join(re.findall(r"\d+$", name)), own["label"])
        if column != own["label"] and (_NUMBERED.fullmatch(column) or len(set(table.columns[column])) > 1):
            own["annotator"] = column
            if column != name:
                people.pop(column, None)
    return people
