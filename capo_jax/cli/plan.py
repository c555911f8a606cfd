"""capo plan."""

import json
from typing import Annotated

from typer import Option

from capo_jax.cli.options import AsJson, CellNumber, Config, Numbering, Overrides, positive, share
from capo_jax.console import print_table


def plan(
    config: Config,
    overrides: Overrides,
    cell: CellNumber = None,
    workdir: Numbering = None,
    topology: Annotated[
        str | None, Option(help="Compile for these: h100-8, v5e-16, or h100 for the fewest that fit.")
    ] = None,
    utilization: Annotated[float, Option(parser=share, metavar="SHARE", help="Of the peak, for chip-hours.")] = 0.3,
    memory_gib: Annotated[
        float | None,
        Option(
            parser=positive, metavar="NUMBER", help="That JAX may use of a device (default: the topology's, or here)."
        ),
    ] = None,
    peak_tflops: Annotated[
        float | None,
        Option(
            parser=positive,
            metavar="NUMBER",
            help="Of a device (default: the topology's in the model's dtype, or a TPU v5e's).",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Will it fit, and at what cost?"""
    import jax

    from capo_jax.cli.configs import choose_one
    from capo_jax.compute.planning import make_plan, smallest_fitting
    from capo_jax.compute.topologies import GIB, find_topologies

    settings = choose_one(config, overrides, workdir, cell).settings
    name = topology or ("" if memory_gib else settings["hardware.devices"])
    if name:
        jax.config.update("jax_platforms", "cpu")  # It only compiles, so it takes no accelerator from a run.
    devices = smallest_fitting(settings, find_topologies(name)) if name else None
    memory, peak = memory_gib and memory_gib * GIB, peak_tflops and peak_tflops * 1e12
    found = make_plan(settings, devices, utilization, memory, peak)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    mesh, decoding = (", ".join(f"{a} {size}" for a, size in found[key].items()) for key in ("mesh", "decoding_mesh"))
    rows = {
        "parameters": f"{found['parameters']:,}, with {found['trainable_parameters']:,} trained for each annotator",
        "devices": f"{found['devices']} ({mesh}), in {found['dtype']}, with {found['rows_per_device']} row(s) each"
        + " and remat" * found["remat"],
        **({"for decoding": decoding} if decoding != mesh else {}),
        **{
            name
            + " step" * (name in found["bytes_per_step"]): f"{size / GIB:.2f} GiB a device ({found['memory_source']})"
            for name, size in found["bytes_per_program"].items()
        },
        "fits": f"{'yes' if found['fits'] else 'NO'}, in the {found['bytes_available'] / GIB:.1f} GiB that JAX may use",
        "disk": f"{found['disk_bytes'] / GIB:.1f} GiB of weights on each host",
        "training": f"{found['tokens']:,} tokens, {found['flops']:.2e} FLOPs",
        "chip-hours": f"{found['chip_hours']:.3g}, at {found['utilization']:.0%} of "
        f"{found['peak_flops'] / 1e12:g} TFLOP/s, without loading, compiling and evaluation",
    }
    print_table([found["model"], found["topology"] or ""], rows.items(), text_columns=2)
    for line in found["advice"]:
        print(f"- {line}")
