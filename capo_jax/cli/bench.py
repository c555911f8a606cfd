"""capo bench."""

import json
from typing import Annotated

from typer import Option

from capo_jax.cli.options import AsJson, CellNumber, Config, Numbering, Overrides, positive
from capo_jax.console import print_table
from capo_jax.errors import look_up
from capo_jax.storage import Record


def bench(
    config: Config,
    overrides: Overrides,
    cell: CellNumber = None,
    workdir: Numbering = None,
    parts: Annotated[
        str, Option(help="What to time: these, prediction, scaling and cell. capo is always timed.")
    ] = "capo,sft,reference,decoding,pipeline",
    seconds: Annotated[float, Option(parser=positive, metavar="NUMBER", help="For each part.")] = 20.0,
    trace: Annotated[
        str | None, Option(metavar="FOLDER", help="Write a profiler trace of the CAPO steps here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """The speed of each part."""
    from capo_jax.cli.configs import choose_one
    from capo_jax.compute.benchmark import PARTS, Benchmark
    from capo_jax.compute.cell_clock import time_cell
    from capo_jax.methods.experiment import Experiment
    from capo_jax.methods.inputs import Inputs
    from capo_jax.settings.config import make_config
    from capo_jax.sweeps.sweeps import run_experiment

    names = [name for name in parts.split(",") if name not in ("", "capo")]
    for name in names:
        look_up({**PARTS, "cell": time_cell}, name, "part of the benchmark")
    settings = make_config(choose_one(config, overrides, workdir, cell).settings)
    found = Benchmark(Experiment(Inputs(settings)), seconds).run([name for name in names if name != "cell"], trace)
    if "cell" in names:
        settings.wandb.mode = settings.wandb.mode.replace("online", "offline")
        found["cell"] = time_cell(lambda scratch: run_experiment(settings, scratch, "bench"))
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        _print(found)


def _print(found: Record) -> None:
    from capo_jax.compute.topologies import GIB

    def of_step(step: Record) -> str:
        return (
            f"{step['tokens_per_second']:,.0f} useful tokens/s, rows {step['row_fill']:.1%} full, "
            f"utilisation {step['utilization']:.0%}, compiled in {step['compile_seconds']:.1f} s"
        )

    layout = found["layout"]
    rows = {
        "capo": f"{found['pairs_per_second']:,.2f} pairs/s, {of_step(found)}",
        "arithmetic": f"{found['flops_per_second'] / 1e9:,.1f} GFLOP/s, where one device multiplies matrices at "
        f"{found['matmul_flops_per_second'] / 1e9:,.0f}",
        "memory": f"{found['peak_memory_bytes'] / GIB:.2f} GiB at the peak, of which the step's arrays are "
        f"{found['step_memory_bytes'] / GIB:.2f}, at {found['pairs_per_update']:.1f} pairs an update",
        "layout": f"{layout['packed'] / layout['pairs']:.1f} token slots a pair, "
        f"against {layout['as_pairs'] / layout['pairs']:.1f} as separate pairs",
    }
    if sft := found.get("sft"):
        rows["sft"] = f"{sft['targets_per_second']:,.2f} responses/s, {of_step(sft)}"
    for name in ("reference", "decoding", "pipeline"):
        if name in found:
            rows[name] = f"{found[name]['tokens_per_second']:,.0f} tokens/s"
    if "prediction" in found:
        rows["prediction"] = f"{found['prediction']['items_per_second']:,.2f} items/s"
    for each in found.get("scaling", []):
        rows["{items} items, {annotators} annotators".format(**each)] = (
            f"{each['seconds']:.2f} s an epoch, {each['pairs_per_second']:,.0f} pairs/s, "
            f"{each['step_memory_bytes'] / 2**20:.1f} MiB"
        )
    place = "{adapters} adapter(s) on {dataset}, {devices} x {device}, {dtype}".format(**found)
    print_table([found["model"], place], rows.items(), text_columns=2)
    if "cell" in found:
        _print_cell(found["cell"])


def _print_cell(cell: Record) -> None:
    columns = {"seconds": "seconds", "compiling": "compile_seconds", "host": "host_seconds", "device": "device_seconds"}
    rest = {key: cell[key] - sum(stage[key] for stage in cell["stages"]) for key in (*columns.values(), "compilations")}
    rows = [
        [
            part["name"],
            *(f"{part[key]:.1f}" for key in columns.values()),
            part["compilations"],
            f"{part['tokens_per_second']:,.0f}" if "tokens_per_second" in part else "",
        ]
        for part in (*cell["stages"], rest | {"name": "data and results"}, cell | {"name": "whole cell"})
    ]
    print()
    print_table(["stage", *columns, "compilations", "tokens/s"], rows)
