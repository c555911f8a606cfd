"""ExPUNations (Sun et al. 2022): how funny a pun is, and why. The texts are those of SemEval-2017 Task 7."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from etils import epath

from capo_jax.data.corpus import SPLITS, Annotation, Item
from capo_jax.data.tasks import Task

TASK = Task(
    "How funny is the joke? Give a label from 1 (not at all) to 5 (very) and explain the joke.",
    "Joke: {text}",
    ("1", "2", "3", "4", "5"),
    ordinal=True,
)

_LABELS_URL = "https://raw.githubusercontent.com/amazon-science/expunations/8ca1f404d288d8621f63d4b66239c44ade91dcbc"
_TEXTS_URL = "https://raw.githubusercontent.com/hhexiy/pungen/db733d26a366caa8df0eb14b09f509ca446ec32b"
_FILES = {
    "expunations_annotated_full.json": "d2f40ee3a9363ebf821f3952f88bbd497650bdeeccef22538254fadd69b86a89",
    "subtask1-heterographic-test.xml": "fbc1fe7308695499538d39ec94bbd0bde22669c4fe435726daf06b7df4368d6e",
    "subtask1-homographic-test.xml": "b1b001e45fc93fa3e4e7123b890200fc7460fdb35e9ad5d6c3b9685057de1963",
}
_FOLDERS = {"json": f"{_LABELS_URL}/data", "xml": f"{_TEXTS_URL}/data/semeval2017_task7/data/test"}
CHECKSUMS = {f"ExPUNations/{name}": checksum for name, checksum in _FILES.items()}
URLS = {f"ExPUNations/{name}": f"{_FOLDERS[name.rpartition('.')[2]]}/{name}" for name in _FILES}

_SPLIT_BY_LAST_DIGIT = {"0": "test", "1": "test", "2": "dev"}


def read(paths: Sequence[epath.Path]) -> dict[str, tuple[Item, ...]]:
    """`paths` are the annotations, and then the texts."""
    texts = {
        text.get("id"): " ".join(word.text or "" for word in text)
        for path in paths[1:]
        for text in ElementTree.fromstring(path.read_bytes())
    }
    splits: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for record in json.loads(paths[0].read_bytes()):
        if annotations := tuple(_annotations(record)):
            item = Item(record["ID"], {"text": texts[record["ID"]]}, annotations)
            splits[_SPLIT_BY_LAST_DIGIT.get(item.id[-1], "train")].append(item)
    return {split: tuple(items) for split, items in splits.items()}


def _annotations(record: Mapping[str, Any]) -> Iterator[Annotation]:
    """Whoever saw no joke gave a funniness of 0."""
    columns = (record[name] for name in ("Annotator_IDs", "Funniness (1-5)", "Natural language explanation"))
    for number, funniness, explanation in zip(*columns, strict=True):
        if str(funniness) in TASK.labels and explanation.strip():
            yield Annotation(f"Ann{number + 1}", str(funniness), explanation.strip())
