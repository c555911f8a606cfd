"""UKPConvArg1 (Habernal and Gurevych 2016): which of two arguments is more convincing, and why.

The files have real workers' ids and the arguers' user names. Neither leaves this module.
"""

import collections
import importlib.resources
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from etils import epath

from capo_jax.data.corpus import SPLITS, Annotation, Item
from capo_jax.data.tasks import Task

TASK = Task(
    "Which argument is more convincing? Give the label a1, a2 or equal, and explain it.",
    "Debate: {debate}\nStance: {stance}\nA1: {a1}\nA2: {a2}",
    ("a1", "a2", "equal"),
)

_URL = (
    "https://raw.githubusercontent.com/UKPLab/acl2016-convincing-arguments/"
    "ca9d24e41b8805ff2e1d3585d552b49bb64a65f7/data/UKPConvArg1-full-XML"
)
_FILES = [
    line.split() for line in (importlib.resources.files(__package__) / "arguments.sha256").read_text().splitlines()
]
CHECKSUMS = {f"UKPConvArg1/{name}": checksum for checksum, name in _FILES}
URLS = {f"UKPConvArg1/{name}": f"{_URL}/{name}" for _, name in _FILES}

_INPUTS = {"debate": "debateMetaData/title", "stance": "arg1/stance", "a1": "arg1/text", "a2": "arg2/text"}
# Arguments recur among the pairs of a debate, so whole debates are held out.
_HELD_OUT = {"dev": ("firefox-vs", "should-physical"), "test": ("ban-plastic", "india-has", "is-the-school")}


def read(paths: Sequence[epath.Path]) -> dict[str, tuple[Item, ...]]:
    """Ann1 is the worker with the most training annotations. Ties go by first appearance, and never by id."""
    splits: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for path in paths:
        split = next((split for split, starts in _HELD_OUT.items() if path.name.startswith(starts)), "train")
        splits[split] += _items(path)
    written = collections.Counter(a.annotator for item in splits["train"] for a in item.annotations)
    workers = dict.fromkeys(a.annotator for items in splits.values() for item in items for a in item.annotations)
    names = {worker: f"Ann{rank}" for rank, worker in enumerate(sorted(workers, key=lambda w: -written[w]), 1)}

    def numbered(item: Item) -> Item:
        return item._replace(annotations=tuple(a._replace(annotator=names[a.annotator]) for a in item.annotations))

    return {split: tuple(map(numbered, items)) for split, items in splits.items()}


def _items(path: epath.Path) -> Iterator[Item]:
    for pair in ElementTree.fromstring(path.read_bytes()):
        annotations = tuple(
            Annotation(_text(each, "turkID"), _text(each, "value"), _text(each, "reason"))
            for each in pair.iter("mTurkAssignment")
        )
        yield Item(_text(pair, "id"), {name: _text(pair, place) for name, place in _INPUTS.items()}, annotations)


def _text(element: ElementTree.Element, place: str) -> str:
    return " ".join(element.findtext(place, "").split())
