"""capo inspect."""

import argparse
import re

from capo_jax import pages, storage
from capo_jax.console import log, plain, print_json, print_table
from capo_jax.inspection import page
from capo_jax.study.use.inspecting import Inspection
from capo_jax.study.use.trained import TrainedCell

_CHARACTERS_SHOWN = 70


def inspect(args: argparse.Namespace) -> None:
    inspection = Inspection(TrainedCell(args.workdir, args.cell), args.annotator, args.method)
    parts = {
        "biases": inspection.biases,
        "influence": lambda: inspection.influence(args.behaviour, args.counterfactual, args.item),
        "alternatives": inspection.alternatives,
    }
    found = inspection.about | {name: look() for name, look in parts.items() if args.part in (name, None)}
    if args.out or not args.json:
        path = (
            args.out
            or re.sub(r"[^\w-]+", "_", "-".join(filter(None, ["inspect", args.annotator, args.part]))) + ".html"
        )
        storage.write_text(path, page.make_page(found).html())
        log.info("The page is %s", path)
    if args.json:
        print_json(inspection.about | found[args.part] if args.part else found)
        return
    for section in page.sections(found):
        print(plain(f"\n{section.title}. {section.verdict}\n"))
        if section.rows:
            print_table(section.header, [list(map(_short, row)) for row in section.rows], len(section.header))


def _short(cell: object) -> str:
    text = plain(" ".join(pages.show(cell).split()))
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[: _CHARACTERS_SHOWN - 1]}\N{HORIZONTAL ELLIPSIS}"
