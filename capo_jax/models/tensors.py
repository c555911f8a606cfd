"""Lazy views of the tensors in a model's files."""

import pathlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors

from capo_jax.errors import CapoError
from capo_jax.models import torch_files
from capo_jax.models.transformer import Transformer

Family = type[Transformer]
Views = dict[str, Any]  # Each gives an array when it is sliced.

_ROWS_COMPARED = 4096


def open_tensors(paths: Iterable[pathlib.Path], family: Family) -> Views:
    """By our names for them."""
    views = {our_name(name, family): view for path in paths for name, view in open_file(path).items()}
    return {name: view for name, view in views.items() if not re.fullmatch(family.IGNORED, name)}


def open_file(path: pathlib.Path) -> Views:
    is_pickled = path.suffix == ".bin"
    try:
        if is_pickled:
            return torch_files.read_tensors(path)
        file = safetensors.safe_open(path, framework="numpy")
        return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (safetensors.SafetensorError, ValueError, OSError) as error:
        raise CapoError(
            f"{path} is not a whole {'PyTorch zip' if is_pickled else 'safetensors'} file: {error}."
        ) from error


def our_name(stored: str, family: Family) -> str:
    """Without the family's prefix."""
    # The first BERT files kept TensorFlow's names for LayerNorm.
    name = stored.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    name = name.replace(family.PART, "", 1)  # It stands before the prefix in files, and after it in adapters.
    name = re.sub(r"^lm_head\b", family.HEAD, name)  # transformers 5 has one name for every head.
    return name.removeprefix(family.PREFIX)


def ends(family: Family) -> tuple[str, str]:
    """The names of the two tensors that can be tied: the tokens' embeddings and the head."""
    return f"{family.TABLES[0]}.weight", f"{family.HEAD}.weight"


def shape_of(view: Any) -> tuple[int, ...]:
    return tuple(view.get_shape()) if hasattr(view, "get_shape") else view.shape


def are_equal(first: Any, second: Any) -> bool:
    if first is second or shape_of(first) != shape_of(second):
        return first is second
    rows = shape_of(first)[0]
    parts = ((slice(start, min(start + _ROWS_COMPARED, rows)), slice(None)) for start in range(0, rows, _ROWS_COMPARED))
    return all(np.array_equal(first[part], second[part]) for part in parts)
