"""VariErrNLI's original release, `varierr.json`, which has each explanation's validity judgements."""

from collections.abc import Mapping
from typing import Any

from capo_jax.data.corpus import Annotation
from capo_jax.data.files.collection import Collection
from capo_jax.data.files.formats.records import Numbered
from capo_jax.data.files.formats.tables import clean
from capo_jax.data.files.names import USUAL_NAMES
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError

TASK = Task(
    instruction="Is the statement entailed by the context, neutral, or a contradiction? Give a label and explain it.",
    template="Context: {context}\nStatement: {statement}",
    labels=("entailment", "neutral", "contradiction"),
    multilabel=True,
)


def is_original(record: Any) -> bool:
    return isinstance(record, dict) and all(isinstance(record.get(label), list) for label in TASK.labels)


def add_records(into: Collection, records: Numbered, name: str, split: str) -> None:
    """Annotator K becomes AnnK+1, as in the LeWiDi files."""
    if into.options.input_columns or any(map(into.options.column, USUAL_NAMES)):
        raise CapoError(f"{name} is VariErr's release, and has no columns to name. data.template chooses the inputs.")
    into.task = TASK
    into.columns[name] = {"id": "item", "context": "input", "statement": "input"}
    into.columns[name] |= dict.fromkeys(TASK.labels, "annotators and explanations of this label")
    for number, record in records:
        place = f"{name}, line {number}".__str__
        try:
            inputs = {key: clean(record[key], name, "line", number) for key in TASK.input_names}
            annotations = into.item(place, split, record["id"], inputs)
            for label, given in ((key, each) for key in TASK.labels for each in record[key]):
                if into.options.validated_only and not _is_validated(given):
                    into.skip(place, "that their author did not validate")
                else:
                    reason = clean(given["reason"], name, "line", number)
                    into.add(place, annotations, Annotation(f"Ann{int(given['annotator']) + 1}", label, reason))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            raise CapoError(f"{place()}: not a VariErr record: {cause}.") from error


def _is_validated(given: Mapping[str, Any]) -> bool:
    """Whether its author, in the second round, still found that it makes sense."""
    return any(each["annotator"] == given["annotator"] and each["makes_sense"] for each in given["judgments"])
