"""capo plan."""

import argparse
import json

import jax

from capo_jax.cli.configs import workdir_of
from capo_jax.compute.planning import make_plan, smallest_fitting
from capo_jax.compute.topologies import GIB, find_topologies
from capo_jax.console import print_table


def plan(args: argparse.Namespace) -> None:
    settings = workdir_of(args).cell(args.cell).settings
    name = args.topology or ("" if args.memory_gib else settings["hardware.devices"])
    if name:
        jax.config.update("jax_platforms", "cpu")  # It only compiles, so it takes no accelerator from a run.
    topology = smallest_fitting(settings, find_topologies(name)) if name else None
    memory, peak = args.memory_gib and args.memory_gib * GIB, args.peak_tflops and args.peak_tflops * 1e12
    found = make_plan(settings, topology, args.utilization, memory, peak)
    if args.json:
        print(json.dumps(found, indent=2))
        return
    mesh, decoding = (", ".join(f"{a} {size}" for a, size in found[key].items()) for key in ("mesh", "decoding_mesh"))
    rows = {
        "parameters": f"{found['parameters']:,}, with {found['trainable_parameters']:,} trained for each annotator",
        "devices": f"{found['devices']} ({mesh}), in {found['dtype']}, with {found['rows_per_device']} row(s) each",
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
