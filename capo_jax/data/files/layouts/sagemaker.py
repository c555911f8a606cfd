"""SageMaker Ground Truth's annotations for consolidation: each worker's form is JSON in a string."""

import json
from collections.abc import Iterator

from capo_jax.data.files.layouts.layout import Layout, Record, Row, leaves


def _rows(record: Record) -> Iterator[Row]:
    data = {"text": record["dataObject"].get("content")}
    for each in record["annotations"]:
        about = {"id": record["datasetObjectId"], "workerId": each["workerId"]}
        yield Row(about, leaves("Answer", json.loads(each["annotationData"]["content"])), data)


LAYOUT = Layout("SageMaker Ground Truth", lambda record: {"datasetObjectId", "dataObject"} <= record.keys(), _rows)
