"""VariErrNLI's original release, `varierr.json`, which has each explanation's validity judgements."""

from collections.abc import Iterator

from capo_jax.data.files.layouts.layout import Layout, Record, Row
from capo_jax.data.tasks import Task

TASK = Task(
    instruction="Is the statement entailed by the context, neutral, or a contradiction? Give a label and explain it.",
    template="Context: {context}\nStatement: {statement}",
    labels=("entailment", "neutral", "contradiction"),
    multilabel=True,
)


def _rows(record: Record) -> Iterator[Row]:
    """Annotator K becomes AnnK+1, as in the LeWiDi files. In a second round, each judged their own explanations."""
    for label, given in ((key, each) for key in TASK.labels for each in record[key]):
        is_validated = any(own["annotator"] == given["annotator"] and own["makes_sense"] for own in given["judgments"])
        about = {"id": record["id"], "annotator": f"Ann{int(given['annotator']) + 1}"}
        about["validity"] = "validated" if is_validated else "unvalidated"
        yield Row(about, {"label": label, "reason": given["reason"]}, {key: record[key] for key in TASK.input_names})


LAYOUT = Layout("VariErr", lambda record: all(isinstance(record.get(key), list) for key in TASK.labels), _rows)
