"""The columns that `capo correct` adds to annotations: the answer that was rejected, and whether a model wrote it."""

import re
from collections.abc import Iterator

from capo_jax.data.corpus import Annotation
from capo_jax.data.files.collection import Collection
from capo_jax.data.files.formats.tables import Table
from capo_jax.errors import CapoError

# They pass through a collection as the annotations of two more people, whose names begin with the annotator's.
REJECTED, MODEL_WRITTEN = "\0rejected", "\0model_written"

_COLUMN = re.compile(r"model_written|rejected(?:[._ ](\w+))?", re.I)
_WHOLE = ("rejected", "text", "answer", "response")  # After "rejected", these name a whole response.
_YES, _NO = ("true", "yes", "1"), ("false", "no", "0", "")


class Corrections:
    """Takes its columns out of a table, so that none is mistaken for a label or an input."""

    def __init__(self, into: Collection, table: Table) -> None:
        self._task, self._table = into.corrected_task, table
        inputs = self._task.input_names if self._task else ()
        found = {name: match for name in table.columns if name not in inputs and (match := _COLUMN.fullmatch(name))}
        found = found if self._task or "model_written" in map(str.lower, found) else {}
        self._columns = {(match[1] or name).lower(): table.columns.pop(name) for name, match in found.items()}
        unread = [name for name in found if name.lower() != "model_written"]
        if self._task and unread and self._columns.keys().isdisjoint(("label", *_WHOLE)):
            raise CapoError(
                f"{table.name}: the column {unread[0]!r} is not a rejected answer that can be read. "
                "Call it rejected, or give rejected_label and rejected_explanation."
            )

    def beside(self, row: int, given: Annotation) -> Iterator[Annotation]:
        if not (self._task and given.annotator and given.label):
            return
        if self.is_model_written(row):
            yield given._replace(annotator=given.annotator + MODEL_WRITTEN)
        label, explanation = self._cell("label", row), self._cell("explanation", row)
        whole = (self._cell(name, row) for name in _WHOLE)
        if not label and (text := next(filter(None, whole), "")):
            if not (answer := self._task.parse(text)):
                raise CapoError(
                    f"{self._table.place(row)}: the rejected answer {text[:40]!r} is no response of this task. Give "
                    'its "label" and "explanation", or the "text" that `capo generate` prints.'
                )
            label, explanation = answer
        if label:  # The model's text may have had none.
            yield Annotation(given.annotator + REJECTED, label, explanation)

    def _cell(self, name: str, row: int) -> str:
        return self._columns[name][row] if name in self._columns else ""

    def is_model_written(self, row: int) -> bool:
        if (cell := self._cell("model_written", row)).lower() not in _YES + _NO:
            raise CapoError(f"{self._table.place(row)}: model_written must be true or false, not {cell[:40]!r}.")
        return cell.lower() in _YES
