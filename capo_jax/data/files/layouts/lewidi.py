"""The files of the Learning with Disagreements (LeWiDi) shared tasks of 2023 and 2025."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from capo_jax.data.corpus import Annotation
from capo_jax.data.files.collection import Collection
from capo_jax.data.files.formats import text
from capo_jax.data.files.formats.tables import as_text, clean
from capo_jax.errors import CapoError

_CONVABUSE_TASK = re.compile(r"abusive?ness detection")


def is_lewidi(value: Any) -> bool:
    first = next(iter(value.values()), None) if isinstance(value, dict) else None
    if not (isinstance(first, dict) and "text" in first):
        return False
    votes = first.get("annotations")
    is_map = isinstance(votes, dict) and not any(isinstance(vote, dict) for vote in votes.values())
    return is_map or isinstance(votes, str) or "annotation task" in first


def add_entries(into: Collection, entries: Mapping[str, Any], name: str, file_split: str) -> None:
    into.columns[name] = {"text": "input", "annotations": "annotator and label", "other_info": "explanations, if any"}
    for item_id, entry in entries.items():
        place = f"{name}, item {item_id}".__str__
        try:
            given = _inputs(entry["text"])
            inputs = {k: clean(as_text(given[k]), name, "item", item_id) for k in into.options.input_columns or given}
            annotations = into.item(place, file_split or as_text(entry.get("split")).strip(), item_id, inputs)
            votes, other = list(_votes(entry, place())), entry.get("other_info") or {}
            # An annotator can give two labels ("entailment,neutral"), each with its own explanation,
            # so explanations pair with labels and not with annotators.
            explanations = other.get("explanations") or [""] * len(votes)
            if not votes:  # As in a test file whose labels were withheld.
                into.skip(place, "with no label")
                continue
            if len(votes) != len(explanations):
                raise CapoError(f"{place()}: {len(votes)} labels but {len(explanations)} explanations.")
            for vote, explanation in zip(votes, explanations, strict=True):
                reason = clean(as_text(explanation), name, "item", item_id)
                into.add(place, annotations, vote._replace(explanation=reason))
            _add_groups(into, [vote.annotator for vote in votes], other)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            raise CapoError(f"{place()}: not a LeWiDi entry: {cause}.") from error


def _inputs(given: Any) -> Mapping[str, Any]:
    if isinstance(given, str) and given.startswith('{"'):  # ConvAbuse holds JSON in a string.
        with contextlib.suppress(CapoError):
            given = text.parse_json(given, "")
    return given if isinstance(given, dict) else {"text": given}


def _votes(entry: Mapping[str, Any], place: str) -> Iterator[Annotation]:
    given = entry["annotations"] or {}
    if not isinstance(given, dict):
        names, labels = entry["annotators"].split(","), given.split(",")
        if len(names) != len(labels):
            raise CapoError(f"{place}: {len(names)} annotators but {len(labels)} labels.")
    for name, own in given.items() if isinstance(given, dict) else zip(names, labels, strict=True):
        for label in own if isinstance(own, list) else as_text(own).split(","):
            if label.strip() and _CONVABUSE_TASK.fullmatch(entry.get("annotation task", "")):
                # Its ratings run from -3 to 1, and its task is whether one is below 0.
                is_abusive = float(label) < 0
                yield Annotation(name.strip(), str(int(is_abusive)), "", intensity=f"{-float(label):g}" * is_abusive)
            elif label.strip():
                yield Annotation(name.strip(), label.strip(), "")


def _add_groups(into: Collection, annotators: list[str], other: Mapping[str, Any]) -> None:
    """ArMIS and HS-Brexit say in each item which group an annotator belongs to."""
    groups = dict(zip(annotators, other.get("annotators group", "").split(","), strict=False))
    for annotator in annotators:
        if isinstance(group := other.get(annotator) or other.get(groups.get(annotator, "")), str):
            into.traits[annotator]["group"] = group
