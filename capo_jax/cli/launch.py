"""capo launch slurm, tpu and wandb, and capo fetch."""

import argparse
import os
import shutil
import signal
import subprocess
import uuid
from collections.abc import Sequence

import jax

from capo_jax import storage
from capo_jax.cli.configs import cells_of, workdir_of
from capo_jax.compute.topologies import GIB
from capo_jax.console import log
from capo_jax.errors import CapoError, RunError
from capo_jax.launch import requirements, scripts
from capo_jax.launch.scripts import Launch
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir


def slurm(args: argparse.Namespace) -> None:
    """One job array for each kind of hardware. A flag wins over the config."""
    jax.config.update("jax_platforms", "cpu")  # Not by the environment, which sbatch hands on to the jobs.
    given = {"nodes": args.nodes if args.nodes > 1 else None, "gres": args.gpus and f"gpu:{args.gpus}"}
    given |= {"cpus-per-task": args.cpus, "mem": args.memory and f"{args.memory}G", "partition": args.partition}
    given |= {"time": args.time, "account": args.account}
    workdir, launches = workdir_of(args), []
    cells = cells_of(workdir, args)
    for hardware, own in requirements.by_hardware(cells, "" if args.gpus else None).items():
        options = scripts.slurm_options(hardware) | {name: value for name, value in given.items() if value}
        launches.append(scripts.slurm(workdir, own, options, args.sbatch, args.parallel, args.grace, args.max_restarts))
    _check(args, workdir, cells)
    for launch in launches:
        if _prepare(launch, args, "sbatch"):
            workdir.save()  # So that `capo status` works while the jobs wait.
            _run(launch)


def wandb(args: argparse.Namespace) -> None:
    args.overrides["wandb.mode"] = "online"  # An agent cannot work offline.
    workdir = workdir_of(args)
    cells = cells_of(workdir, args)
    launch = scripts.wandb(workdir, cells)
    _check(args, workdir, cells)
    if _prepare(launch, args, "bash"):
        _run(launch)


def tpu(args: argparse.Namespace) -> None:
    """One slice of each size, in turn."""
    workdir, launches, checks = workdir_of(args), [], not (args.dry_run or args.no_check)
    cells = cells_of(workdir, args)
    settings = {
        "NAME": args.name
        or f"capo-{storage.digest([str(workdir.root), args.cells] if args.cells else str(workdir.root))[:8]}",
        "PROJECT": args.project,
        "ZONE": args.zone,
        "RUNTIME": args.runtime_version,
        **scripts.sort_gcloud_flags([*(["--spot"] if args.spot else []), *args.gcloud]),
        "POLL_SECONDS": args.poll_seconds,
        "MAX_RESTARTS": args.max_restarts,
        "PROBE": workdir.root / f".probe-{uuid.uuid4().hex}" if checks else "",
    }
    if checks:
        requirements.check_models(cells, os.environ.get("HF_TOKEN") or False)  # Workers get no other login.
    for hardware, own in requirements.by_hardware(cells, args.topology).items():
        launches.append(scripts.tpu(workdir, own, hardware.topology, settings, requirements.weight_bytes(own)))
    for launch in launches:
        if _prepare(launch, args, "gcloud"):
            bundle = scripts.write_bundle(launch)
            try:
                _run(launch)
            finally:
                bundle.unlink(missing_ok=True)


def fetch(args: argparse.Namespace) -> None:
    sources = requirements.fetch(cells_of(workdir_of(args), args))
    size = sum(path.stat().st_size for source in sources for path in source.weight_files)
    print(f"The data and {len(sources)} model(s), {size / GIB:.1f} GiB, are in the caches.")
    log.info("A node with no network needs the same HF_HOME and CAPO_CACHE_DIR, and HF_HUB_OFFLINE=1.")


def _check(args: argparse.Namespace, workdir: Workdir, cells: Sequence[Cell]) -> None:
    if not (args.dry_run or args.no_check):
        requirements.check_models(cells)
        requirements.check_writable(workdir.root)


def _prepare(launch: Launch, args: argparse.Namespace, program: str) -> bool:
    """Writes the files, or in a dry run prints them and returns False."""
    if args.dry_run:
        for path, text in launch.files.items():
            print(f"# Would write {path}", "" if path.name == "sweep.json" else f"\n{text}", sep="")
        print(f"# Would run: {launch.runner} {launch.script}")
        return False
    if not shutil.which(program):
        raise CapoError(f"{program} is not on the PATH. --dry-run prints what would be run.")
    for path, text in launch.files.items():
        storage.write_text(path, text)
    return True


def _run(launch: Launch) -> None:
    with subprocess.Popen([launch.runner, str(launch.script)]) as process:
        # The script may have a slice to give back, so it hears of a signal and we wait for it.
        previous = {
            n: signal.signal(n, lambda *_: process.terminate()) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        }
        status = process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
    if status:
        raise RunError(f"{launch.runner} {launch.script} ended with status {status}.")
