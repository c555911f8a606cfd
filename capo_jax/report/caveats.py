"""What a reader must know before believing the figures."""

from collections.abc import Iterable, Iterator

from capo_jax.methods.decoder.examples import CUTS
from capo_jax.report.ladders import Findings
from capo_jax.storage import Record


def warnings(findings: Findings) -> Iterator[str]:
    own = [cell.number for cells in findings.groups for cell in cells]
    yield from _grouped((cell, f"Stale. {why}") for cell, why in findings.results.stale.items() if cell in own)
    scored = (cell for cells in findings.groups for cell in cells if findings.split in cell.settings["eval.splits"])
    if left_out := set(own) - {cell.number for cell in scored}:
        yield f"{named_cells(left_out)}: not scored on {findings.split}, and so in no table or figure."
    yield from dict.fromkeys(findings.selector.warnings)
    if findings.selector.choices and findings.split == "dev":
        yield "Settings were chosen on dev and are reported on dev, so the figures are optimistic."
    yield from _grouped((each["cell"], text) for each in _receipts(findings) for text in each.get("warnings", []))


def notes(findings: Findings) -> Iterator[str]:
    if untuned := dict.fromkeys(rung.model for rung in findings.rungs if not rung.is_tuned):
        risk = " A size that its settings suit badly can fake a trend." if len(findings.rungs) > 1 else ""
        yield f"Untuned, in that only one setting ran here: {', '.join(untuned)}.{risk}"
    rows, recorded = list(cut_rows(findings)), {each["cell"] for each in _receipts(findings) if "cuts" in each}
    if most := {name: count for name in CUTS if (count := max((row[name] for row in rows), default=0))}:
        counts = ", and ".join(f"{count:,} {CUTS[name]}" for name, count in most.items())
        yield f"In one method and split of a cell, up to {counts}."
    elif recorded and findings.answering:
        yield "No prompt or response was cut, and no contrast was dropped."
    if unknown := [cell.number for cells in findings.answering_groups for cell in cells if cell.number not in recorded]:
        yield f"{named_cells(unknown)}: what was cut or dropped is not on record."


def cut_rows(findings: Findings) -> Iterator[Record]:
    for receipt in _receipts(findings):
        for place, counts in receipt.get("cuts", {}).items():
            yield {"cell": receipt["cell"], "in": place} | {name: counts.get(name, 0) for name in CUTS}


def _receipts(findings: Findings) -> list[Record]:
    cells = {cell.number for cells in findings.shown for cell in cells}
    return [receipt for receipt in findings.results.receipts if receipt["cell"] in cells]


def _grouped(texts: Iterable[tuple[int, str]]) -> Iterator[str]:
    """Each text once, after the cells that it is said of."""
    cells: dict[str, list[int]] = {}
    for cell, text in texts:
        cells.setdefault(text, []).append(cell)
    return (f"{named_cells(own)}: {text}" for text, own in cells.items())


def named_cells(indices: Iterable[int]) -> str:
    found = sorted(indices)
    return f"Cell{'s' * (len(found) > 1)} {', '.join(map(str, found))}"
