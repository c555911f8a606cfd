"""capo launch slurm, tpu and wandb, and capo fetch."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from capo_jax import storage
from capo_jax.cli.options import CellNumbers, Config, DryRun, NewWorkdir, Numbering, Overrides
from capo_jax.console import log
from capo_jax.errors import CapoError, RunError

if TYPE_CHECKING:
    from capo_jax.launch.scripts import Launch
    from capo_jax.workdir.cells import Cell
    from capo_jax.workdir.folder import Workdir


NoCheck = Annotated[bool, Option("--no-check", help="Do not first check the models and the work directory.")]
MaxRestarts = Annotated[int, Option(min=0, help="Give up after this many.")]


def slurm(
    config: Config,
    overrides: Overrides,
    workdir: NewWorkdir,
    numbers: CellNumbers = None,
    dry_run: DryRun = False,
    no_check: NoCheck = False,
    max_restarts: MaxRestarts = 20,
    nodes: Annotated[int, Option(min=1, help="For each cell.")] = 1,
    gpus: Annotated[int, Option(min=0, help="On each node.")] = 0,
    cpus: Annotated[int | None, Option(min=1, help="On each node (default: 4 a GPU).")] = None,
    memory: Annotated[int | None, Option(min=1, metavar="GIB", help="On each node (default: 48 a GPU).")] = None,
    time: Annotated[str, Option(help="The limit, at which a cell is requeued.")] = "4:00:00",
    grace: Annotated[int, Option(min=1, help="Seconds for saving before the limit.")] = 180,
    parallel: Annotated[int | None, Option(min=1, help="The most cells to run at once.")] = None,
    partition: str | None = None,
    account: str | None = None,
    sbatch: Annotated[list[str] | None, Option(metavar="OPTION", help="Others: --sbatch=--qos=long.")] = None,
) -> None:
    """Submit a job array over the cells.

    One job array for each kind of hardware. A flag wins over the config.
    """
    import jax

    from capo_jax.cli.configs import choose
    from capo_jax.launch import requirements, scripts

    jax.config.update("jax_platforms", "cpu")  # Not by the environment, which sbatch hands on to the jobs.
    given = {"nodes": nodes if nodes > 1 else None, "gres": gpus and f"gpu:{gpus}"}
    given |= {"cpus-per-task": cpus, "mem": memory and f"{memory}G", "partition": partition}
    given |= {"time": time, "account": account}
    (planned, cells), launches = choose(config, overrides, workdir, numbers, reads_buckets=not dry_run), []
    sweep = scripts.Sweep.of(planned, config)
    for hardware, own in requirements.by_hardware(cells, "" if gpus else None).items():
        options = scripts.slurm_options(hardware) | {name: value for name, value in given.items() if value}
        launches.append(scripts.slurm(sweep, own, options, sbatch or [], parallel, grace, max_restarts))
    if not (dry_run or no_check):
        _check(planned, cells)
    for launch in launches:
        if _prepare(launch, dry_run, "sbatch"):
            _number_for_good(planned)
            _run(launch)


def wandb(
    config: Config,
    overrides: Overrides,
    workdir: NewWorkdir,
    numbers: CellNumbers = None,
    dry_run: DryRun = False,
    no_check: NoCheck = False,
) -> None:
    """Register a W&B sweep and start an agent."""
    from capo_jax.cli.configs import choose
    from capo_jax.launch import scripts

    overrides = [*overrides, "wandb.mode=online"]  # An agent cannot work offline.
    planned, cells = choose(config, overrides, workdir, numbers, reads_buckets=not dry_run)
    launch = scripts.wandb(scripts.Sweep.of(planned, config), cells)
    if not (dry_run or no_check):
        _check(planned, cells)
    if _prepare(launch, dry_run, "bash"):
        _number_for_good(planned)
        _run(launch)


def tpu(
    config: Config,
    overrides: Overrides,
    workdir: NewWorkdir,
    project: Annotated[str, Option()],
    zone: Annotated[str, Option()],
    numbers: CellNumbers = None,
    dry_run: DryRun = False,
    no_check: NoCheck = False,
    max_restarts: MaxRestarts = 20,
    topology: Annotated[
        str | None, Option(help="Such as v5e-16, or v5e for the smallest that fits (default: hardware.devices).")
    ] = None,
    spot: Annotated[bool, Option("--spot")] = False,
    name: Annotated[str | None, Option(help="Of the queued resource (default: made from the work directory).")] = None,
    runtime_version: Annotated[str | None, Option(help="Default: Cloud TPU's for the slice.")] = None,
    poll_seconds: Annotated[int, Option(min=0, max=1800)] = 30,
    gcloud: Annotated[list[str] | None, Option(metavar="FLAG", help="Passed on: --gcloud=--reserved.")] = None,
) -> None:
    """Take a Cloud TPU slice, run, and give it back.

    One slice of each size, in turn.
    """
    from capo_jax.cli.configs import choose
    from capo_jax.launch import requirements, scripts

    planned, cells = choose(config, overrides, workdir, numbers, reads_buckets=bool(numbers) and not dry_run)
    sweep, launches, checks = scripts.Sweep.of(planned, config), [], not (dry_run or no_check)
    settings = {
        "NAME": name or f"capo-{storage.digest([str(planned.root), numbers] if numbers else str(planned.root))[:8]}",
        "PROJECT": project,
        "ZONE": zone,
        "RUNTIME": runtime_version,
        **scripts.sort_gcloud_flags([*(["--spot"] if spot else []), *(gcloud or [])]),
        "POLL_SECONDS": poll_seconds,
        "MAX_RESTARTS": max_restarts,
        "PROBE": planned.root / f".probe-{uuid.uuid4().hex}" if checks else "",
    }
    if checks:
        requirements.check_models(cells, os.environ.get("HF_TOKEN") or False)  # Workers get no other login.
    for hardware, own in requirements.by_hardware(cells, topology).items():
        launches.append(scripts.tpu(sweep, own, hardware.topology, settings, requirements.weight_bytes(own)))
    for launch in launches:
        if _prepare(launch, dry_run, "gcloud"):
            bundle = scripts.write_bundle(launch)
            try:
                _run(launch)
            finally:
                bundle.unlink(missing_ok=True)


def fetch(config: Config, overrides: Overrides, numbers: CellNumbers = None, workdir: Numbering = None) -> None:
    """Download a config's data and models."""
    from capo_jax.cli.configs import choose
    from capo_jax.compute.topologies import GIB
    from capo_jax.launch import requirements

    sources = requirements.fetch(choose(config, overrides, workdir, numbers).cells)
    size = sum(path.stat().st_size for source in sources for path in source.weight_files)
    print(f"The data and {len(sources)} model(s), {size / GIB:.1f} GiB, are in the caches.")
    log.info("A node with no network needs the same HF_HOME and CAPO_CACHE_DIR, and HF_HUB_OFFLINE=1.")


def _number_for_good(planned: Workdir) -> None:
    """Queued jobs name their cells by number, so those go into the folder's list now."""
    saved = planned.save()
    if any(cell.number not in [own.number for own in saved.versions_of(cell)] for cell in planned.cells):
        raise CapoError(f"{planned.root} gained other cells just now. Nothing was started: run the command again.")


def _check(workdir: Workdir, cells: Sequence[Cell]) -> None:
    from capo_jax.launch import requirements

    requirements.check_models(cells)
    requirements.check_writable(workdir.root)


def _prepare(launch: Launch, dry_run: bool, program: str) -> bool:
    """Writes the files, or in a dry run prints them and returns False."""
    if dry_run:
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
