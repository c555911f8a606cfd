"""The arguments that several commands share, as types for their signatures."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

OVERRIDE = "--config.KEY"  # Every `--config.a.b=value` reaches the parser as this option, with the value "a.b=value".


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise BadParameter(f"expected a number above 0, not {text!r}.")


def share(text: str) -> float:
    if positive(text) > 1:
        raise BadParameter(f"expected a share such as 0.4, not {text!r}.")
    return float(text)


def _cells(text: str) -> list[int | str]:
    """A launcher that cannot read the folder names cells by their ids."""
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"\d+|[0-9a-f]{16}", part) for part in parts):
        raise BadParameter(f"expected a cell's number, or several such as 0,1,4, not {text!r}.")
    return [part if len(part) == 16 else int(part) for part in parts]


Config = Annotated[str, Option(help="A shipped config's name, or a file.")]
Overrides = Annotated[
    list[str], Option(OVERRIDE, metavar="VALUE", default_factory=list, show_default=False, help="Overrides a key.")
]
Source = Annotated[str, Argument(help="A data set's name (demo, varierr, paraphrase, ...), a file or a folder.")]
SourceConfig = Annotated[str | None, Option(help="For its data.* keys. --config.data.key=value also works without it.")]
NewWorkdir = Annotated[str, Option(help="Where all files go: a folder or a gs:// path.")]
StoredWorkdir = Annotated[str, Argument(help="The work directory of a run or a sweep.")]
Numbering = Annotated[str | None, Option(help="The folder whose numbers --cell gives. Default: a new one.")]
CellNumber = Annotated[int | None, Option("--cell", help="The cell's number.")]
CellNumbers = Annotated[
    Sequence[Any] | None,
    Option("--cell", parser=_cells, metavar="N[,N...]", help="Only the cells with these numbers."),
]
Method = Annotated[str, Option(help="Which trained method.")]
Items = Annotated[str, Option("--input", help="JSON lines, each with an item's inputs.")]
PagePath = Annotated[str | None, Option(help="The page to write. Default: a name here, or with --json no page.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print what would be done, and do nothing.")]
