"""What `capo sweep --dry-run` prints."""

from collections.abc import Sequence

from capo_jax.compute import forecast
from capo_jax.compute.bill import PARTS, Bill, bills
from capo_jax.compute.rates import ASSUMED
from capo_jax.compute.topologies import GIB
from capo_jax.console import compact, duration, listed, log, print_table
from capo_jax.workdir.cells import Cell

_MOST_GROUPS = 24  # More would push the forecast off the screen.


def print_forecast(cells: Sequence[Cell]) -> None:
    found = []
    for bill in bills(cells):
        log.info("%s: %.3g chip-hours on %s", bill.model, bill.chip_hours, _place(bill))
        found.append(bill)
    _print_cells(found)
    _print_groups(found)
    _print_sizes(found)


def _print_cells(found: Sequence[Bill]) -> None:
    def figures(cost: forecast.Cost) -> list[str]:
        return [f"{cost.steps:,}", f"{cost.tokens:,}", f"{cost.flops:.2e}"]

    cells = sorted(((own, bill) for bill in found for own in bill.cells), key=lambda pair: pair[0].cell.number)
    rows = [
        [
            own.cell.number,
            own.cell.title,
            ", ".join(f"{name} of cell {number}" for name, number in own.shared.items()),
            compact(bill.parameters),
            *figures(own.cost),
        ]
        for own, bill in cells
    ]
    rows.append(["total", "", "", "", *figures(forecast.total([own.cost for own, _ in cells]))])
    print_table(["cell", "settings", "shares", "parameters", "steps", "tokens", "FLOPs"], rows, text_columns=3)
    print("\nOf training and the reference pass, with no tuning. A shared step counts in its first cell.")
    if not all(own.is_whole for own, _ in cells):
        print("Label models and their explainers are not counted.")


def _print_groups(found: Sequence[Bill]) -> None:
    groups = [own for bill in found for own in bill.groups if not own.steps[0].is_on_host]
    print(f"\nOne worker would run {len(groups)} groups, each as one program. Scoring is left out.\n")
    rows = [
        [
            number,
            "trials of " * is_trial + listed([*{s.role: 0 for s in steps}], 2),
            "" if is_trial else listed([*map(str, cells)]),
            len(steps),
        ]
        for number, (steps, cells, is_trial) in enumerate(groups, start=1)
    ]
    if len(rows) <= _MOST_GROUPS:
        print_table(["group", "of", "for cells", "together"], rows, text_columns=3)
        print()


def _print_sizes(found: Sequence[Bill]) -> None:
    def times(own: Sequence[Bill]) -> list[str]:
        seconds = [sum(bill.seconds[part] for bill in own) for part in PARTS]
        shown = map(duration, (*seconds, sum(seconds)))
        return [*shown, f"{sum(bill.chip_hours for bill in own):.3g}"]

    rows = [
        [
            bill.model,
            _place(bill),
            bill.dtype + " with remat" * bill.remat,
            *([f"{bill.memory_bytes / GIB:.1f}", f"{bill.fill:.1%}"] if bill.slots else ["", ""]),
            *times([bill]),
        ]
        for bill in found
    ]
    rows.append(["all", "", "", "", "", *times(found)])
    print_table(["model", "on", "in", "GiB", "fill", *PARTS, "time", "chip-hours"], rows, text_columns=3)
    print("\nGiB is a training step's memory on a chip, and fill is the share of its token slots that hold tokens.")
    sources = sorted({bill.rates.source for bill in found})
    print(f"The rates are {' or '.join(sources)}." + " `capo doctor` measures a device's own." * (ASSUMED in sources))
    if any(group.is_trial for bill in found for group in bill.groups):
        print("Each search is taken to widen once. It may run up to tune.max_trials.")
        print("The winning trial is the first seed's model, so its time is under tuning.")
    for warning in filter(None, (bill.warning for bill in found)):
        log.warning("%s", warning)


def _place(bill: Bill) -> str:
    return bill.topology.name if bill.topology else f"this machine ({bill.chips})"
