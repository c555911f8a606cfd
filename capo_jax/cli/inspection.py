"""capo inspect."""

import argparse
import re
from collections.abc import Callable, Mapping

from capo_jax import pages, storage
from capo_jax.console import log, plain, print_json, print_table
from capo_jax.errors import CapoError
from capo_jax.inspection import page
from capo_jax.inspection.run import Inspection
from capo_jax.storage import Record
from capo_jax.use.trained import TrainedCell

_CHARACTERS_SHOWN = 70


def inspect(args: argparse.Namespace) -> None:
    trained = TrainedCell(args.workdir, args.cell)
    inspection = Inspection(trained, args.annotator, args.method)
    if args.part != "alternatives":
        trained.runner(args.annotator, args.method)  # A wrong --method is no reason to leave parts out.
    parts = {
        "biases": inspection.biases,
        "influence": lambda: inspection.influence(args.behaviour, args.counterfactual, args.item),
        "alternatives": inspection.alternatives,
    }
    found = inspection.about | ({args.part: parts[args.part]()} if args.part else _possible(parts))
    if args.out or not args.json:
        cell, method = f"cell{args.cell}" * (args.cell is not None), args.method * (args.method != "capo")
        name = "-".join(filter(None, ["inspect", args.annotator, cell, method, args.part]))
        path = args.out or re.sub(r"[^\w-]+", "_", name) + ".html"
        storage.write_text(path, page.make_page(found).html())
        log.info("The page is %s", path)
    if args.json:
        print_json(inspection.about | found[args.part] if args.part else found)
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
    text = plain(" ".join(pages.show(cell).split()))
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[: _CHARACTERS_SHOWN - 1]}\N{HORIZONTAL ELLIPSIS}"
