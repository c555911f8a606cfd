"""The files of the Learning with Disagreements (LeWiDi) shared tasks of 2023 and 2025: an object of items by id."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from capo_jax.data.files.formats.tables import as_text
from capo_jax.data.files.layouts.layout import Layout, Malformed, Record, Row

_CONVABUSE_TASK = re.compile(r"abusive?ness detection")


def _is_entry(entry: Any) -> bool:
    if not (isinstance(entry, dict) and "text" in entry):
        return False
    votes = entry.get("annotations")
    is_map = isinstance(votes, dict) and not any(isinstance(vote, dict) for vote in votes.values())
    return is_map or isinstance(votes, str) or "annotation task" in entry


def _rows(entry: Record) -> Iterator[Row]:
    inputs, votes, other = entry["text"], list(_votes(entry)), entry.get("other_info") or {}
    if isinstance(inputs, str) and inputs.startswith('{"'):  # ConvAbuse holds JSON in a string.
        with contextlib.suppress(ValueError):
            inputs = json.loads(inputs)
    # An annotator can give two labels ("entailment,neutral"), so explanations pair with labels, not with annotators.
    explanations = other.get("explanations") or [""] * len(votes)
    if votes and len(votes) != len(explanations):
        raise Malformed(f"{len(votes)} labels but {len(explanations)} explanations")
    groups = other.get("annotators group", "").split(",")  # ArMIS and HS-Brexit say which each belongs to.
    for index, (name, label) in enumerate(votes or [("withheld", "")]):
        group = other.get(name) or other.get(groups[index] if index < len(groups) else "")
        about = {"id": entry["id"], "split": entry.get("split"), "annotator": name, "group": group}
        if label and _CONVABUSE_TASK.fullmatch(entry.get("annotation task", "")):
            is_abusive = float(label) < 0  # Its ratings run from -3 to 1, and its task is whether one is below 0.
            about["intensity"], label = f"{-float(label):g}" * is_abusive, str(int(is_abusive))
        answers = {"label": label, "explanation": label and explanations[index]}
        yield Row(about, answers, inputs if isinstance(inputs, dict) else {"text": inputs})


def _votes(entry: Record) -> Iterator[tuple[str, str]]:
    given = entry["annotations"] or {}
    if not isinstance(given, dict):
        names, labels = entry["annotators"].split(","), given.split(",")
        if len(names) != len(labels):
            raise Malformed(f"{len(names)} annotators but {len(labels)} labels")
    for name, own in given.items() if isinstance(given, dict) else zip(names, labels, strict=True):
        labels = own if isinstance(own, list) else as_text(own).split(",")
        yield from ((name.strip(), label.strip()) for label in labels if label.strip())


LAYOUT = Layout("LeWiDi", _is_entry, _rows, {"intensity": "intensity", "trait": "group"}, shown=True)
