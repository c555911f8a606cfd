"""What the config can say about reading a data set. docs/data.md explains each key."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from capo_jax.errors import unknown

_SCALES = ("auto", "nominal", "ordinal")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The fields are config keys under `data.`. Empty means: work it out from the files."""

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
    validated_only: bool = False
    split_seed: int = 0
    instruction: str = ""
    template: str = ""
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.scale not in _SCALES:
            raise unknown("value of data.scale", self.scale, _SCALES)

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        """From a config's `data` section."""
        return cls(**{field.name: data[field.name] for field in dataclasses.fields(cls)})

    def for_files(self) -> Self:
        """Without the keys that apply to any corpus, after it is read."""
        return dataclasses.replace(self, instruction="", template="", exclude=())
