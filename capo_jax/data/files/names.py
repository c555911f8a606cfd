"""The names that columns usually have, and when two names or texts are the same."""

import functools
import re
import unicodedata
from collections.abc import Iterable

# For each role, groups of usual names. The first group that is present wins, and two from one group are ambiguous.
USUAL_NAMES = {
    "item": ("item_id itemid", "item", "instance_id example_id text_id sample_id", "id", "uid"),
    "annotator": (
        "annotator_id annotatorid",
        "annotator",
        "rater_id worker_id workerid coder_id",
        "rater worker coder labeler labeller annotators raters workers",
        "annotator_ids rater_ids worker_ids coder_ids coders",
        "prolific_pid",
    ),
    "label": ("label rating", "labels annotation judgement judgment", "score answer class", "multilabel annotations"),
    "explanation": ("explanation rationale reason", "justification reasoning explanations rationales reasons"),
    "split": ("split", "partition"),
    "round": ("round", "session pass repeat", "time timestamp", "date datetime created_at"),
    "intensity": (),  # Only data.intensity_column names it.
}
PERSON = r"(?:annotator|ann|rater|worker|coder)"

_RANKS = {role: {n: i for i, group in enumerate(own) for n in group.split()} for role, own in USUAL_NAMES.items()}
_INPUT = re.compile(
    r"(text|sentence|question|premise|hypothesis|context|statement|review|post|reply|tweet|passage|prompt)_?\d?"
)
_ABOUT_PERSON = re.compile(rf"({PERSON}|user|judge|participant|who)(_.*)?")
_BESIDE_THE_POINT = {"confidence", "certainty", "difficulty", "feedback", "time", "seconds", "duration", "id", "submit"}


@functools.lru_cache(maxsize=2**16)
def normal(name: str) -> str:
    return re.sub(r"[\W_]+", "_", composed(name).casefold()).strip("_")


def composed(text: str) -> str:
    """The same whether an accent is part of its letter or follows it, as in the names of files on a Mac."""
    return unicodedata.normalize("NFC", text)


def plain(name: str) -> str:
    """The same in each of Unicode's normal forms, and when typed in full-width letters."""
    return unicodedata.normalize("NFKC", name)


@functools.lru_cache(maxsize=2**16)
def person_key(name: str) -> str:
    """The same for "Kim" and "KIM", and for "7" and the "7.0" that a spreadsheet makes of it."""
    return re.sub(r"\.0*$", "", " ".join(plain(name).casefold().split()))


def spaced(text: str) -> str:
    return " ".join(composed(text).split())


def words(name: str) -> list[str]:
    """Also of a name such as goldLabel2."""
    return normal(re.sub(r"(?<=[a-z])(?=[A-Z\d])", "_", name)).split("_")


def usual(header: Iterable[str], role: str) -> list[str]:
    """The columns in the first of the role's groups of names that `header` has."""
    found = [name for name in header if normal(name) in _RANKS[role]]
    best = min((_RANKS[role][normal(name)] for name in found), default=0)
    return [name for name in found if _RANKS[role][normal(name)] == best]


def without_prefix(name: str) -> str:
    """Of MTurk's "Input.text", "text"."""
    return name.lower().removeprefix("input.") if name.lower().startswith("input.") else name


def is_usual_input(name: str) -> bool:
    return bool(_INPUT.fullmatch(normal(without_prefix(name))))


def is_about_person(name: str) -> bool:
    return bool(_ABOUT_PERSON.fullmatch(normal(name)))


def is_beside_the_point(name: str) -> bool:
    """Of a question on a form that is neither the label nor the explanation."""
    return words(name)[-1] in _BESIDE_THE_POINT


def find(header: Iterable[str], name: str) -> str:
    """The column that a setting names, in any letter case, or nothing."""
    return name if name in header else next((each for each in header if normal(each) == normal(name)), "")
