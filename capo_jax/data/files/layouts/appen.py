"""The full report of Appen, once CrowdFlower: a row for each judgment, whose own fields begin with an underscore."""

from collections.abc import Iterator

from capo_jax.data.files.layouts.layout import Layout, Record, Row, split


def _rows(record: Record) -> Iterator[Row]:
    about, data = split(record, lambda key: key.startswith("_") or key.endswith(("_gold", "_gold_reason")))
    is_tainted = str(record.get("_tainted")).lower() == "true"  # Its worker failed too many test questions.
    yield Row(about | {"_status": "tainted" if is_tainted else "trusted"}, {}, data)


_ROLES = {"item": "_unit_id", "annotator": "_worker_id", "status": "_status"}
LAYOUT = Layout("Appen", lambda record: {"_unit_id", "_worker_id"} <= record.keys(), _rows, _ROLES, mixed=True)
