"""capo inspect."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

from typer import Argument, Option

from capo_jax.cli.options import AsJson, CellNumber, Method, PagePath, StoredWorkdir
from capo_jax.console import log, plain, print_json, print_table
from capo_jax.errors import CapoError
from capo_jax.storage import Record

_CHARACTERS_SHOWN = 70


def inspect(
    workdir: StoredWorkdir,
    annotator: Annotated[str, Option()],
    part: Annotated[Literal["biases", "influence", "alternatives"] | None, Argument(help="Default: all three.")] = None,
    method: Method = "capo",
    cell: CellNumber = None,
    out: PagePath = None,
    behaviour: Annotated[
        Literal["likelihood", "label", "margin"], Option(help="For influence: what to explain.")
    ] = "label",
    counterfactual: Annotated[
        Literal["drop", "upweight"], Option(help="For influence: what befalls an annotation.")
    ] = "drop",
    item: Annotated[list[str] | None, Option(help="For influence: a held-out item's id (default: all of dev).")] = None,
    as_json: AsJson = False,
) -> None:
    """What an annotator's model has learnt."""
    from capo_jax.inspection import page
    from capo_jax.inspection.run import Inspection
    from capo_jax.use.trained import TrainedCell

    trained = TrainedCell(workdir, cell)
    inspection = Inspection(trained, annotator, method)
    if part != "alternatives":
        trained.runner(annotator, method)  # A wrong --method is no reason to leave parts out.
    parts = {
        "biases": inspection.biases,
        "influence": lambda: inspection.influence(behaviour, counterfactual, item or []),
        "alternatives": inspection.alternatives,
    }
    found = inspection.about | ({part: parts[part]()} if part else _possible(parts))
    if out or not as_json:
        of_cell, of_method = f"cell{cell}" * (cell is not None), method * (method != "capo")
        name = "-".join(filter(None, ["inspect", annotator, of_cell, of_method, part]))
        page.make_page(found).write(out or re.sub(r"[^\w-]+", "_", name) + ".html")
    if as_json:
        print_json(inspection.about | found[part] if part else found)
        return
    for section in page.sections(found):
        print(plain(f"\n{section.title}. {section.verdict}\n"))
        if section.rows:
            print_table(section.header, [list(map(_short, row)) for row in section.rows], len(section.header))


def _possible(parts: Mapping[str, Callable[[], Record]]) -> Record:
    found, faults = {}, {}
    for name, look in parts.items():
        try:
            found[name] = look()
        except CapoError as error:
            faults[name] = error
    if not found:
        raise next(iter(faults.values()))
    for name, fault in faults.items():
        log.warning("Left out %s: %s", name, fault)
    return found


def _short(cell: object) -> str:
    from capo_jax import pages

    text = plain(" ".join(pages.show(cell).split()))
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[: _CHARACTERS_SHOWN - 1]}\N{HORIZONTAL ELLIPSIS}"
