"""What the config can say about reading a data set."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from capo_jax.data.files import names
from capo_jax.errors import CapoError, unknown

BY_INPUTS = "inputs"  # As data.item_column: rows with the same inputs are one item.
BY_FILE = "file"  # As data.annotator_column: each file is one annotator's, and named after them.
NO_COLUMN = "none"  # As the column of an explanation, a split or a round.

_SCALES = ("auto", "nominal", "ordinal")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The fields are config keys under `data.`. Empty means: as the file's layout or its columns' names say."""

    item_column: str = ""
    annotator_column: str = ""
    label_column: str = ""
    explanation_column: str = ""
    split_column: str = ""
    round_column: str = ""
    intensity_column: str = ""
    input_columns: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    scale: str = "auto"
    metadata: str = ""
    encoding: str = ""
    validated_only: bool = False
    split_seed: int = 0
    instruction: str = ""
    template: str = ""
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.scale not in _SCALES:
            raise unknown("value of data.scale", self.scale, _SCALES)
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise CapoError(
                f"data.encoding is {self.encoding!r}, which is no encoding. Some are cp1250, cp1251, cp1256 and gbk."
            ) from error

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        """From a config's `data` section."""
        return cls(**{field.name: data[field.name] for field in dataclasses.fields(cls)})

    def column(self, role: str) -> str:
        return getattr(self, f"{role}_column")

    def columns(self, header: Iterable[str], role: str) -> list[str]:
        """Those of `header` that the role's key names, or else that have a usual name for it."""
        given = self.column(role)
        return list(filter(None, [names.find(header, given)])) if given else names.usual(header, role)

    def for_files(self) -> Self:
        """Without the keys that apply to any corpus, after it is read."""
        return dataclasses.replace(self, instruction="", template="", exclude=())
