"""The table of annotation tools whose exports are read with no settings."""

from typing import Any

from capo_jax.data.files.layouts import (
    appen,
    argilla,
    doccano,
    label_studio,
    mturk,
    potato,
    prodigy,
    sagemaker,
    varierr,
)
from capo_jax.data.files.layouts.layout import Layout

LAYOUTS = (
    label_studio.JSON,
    label_studio.FLAT,
    argilla.NESTED,
    argilla.FLAT,
    argilla.FIRST,
    prodigy.LAYOUT,
    doccano.LAYOUT,
    potato.RECORDS,
    potato.COLUMNS,
    mturk.LAYOUT,
    appen.LAYOUT,
    sagemaker.LAYOUT,
    varierr.LAYOUT,
)


def layout_of(record: Any) -> Layout | None:
    return next((layout for layout in LAYOUTS if isinstance(record, dict) and layout.recognises(record)), None)
