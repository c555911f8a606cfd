"""Fills in the scripts of `launch/`. Each value is quoted, so that it stays text in the shell."""

import dataclasses
import importlib.metadata
import importlib.resources
import io
import json
import math
import os
import pathlib
import re
import shlex
import sys
import tarfile
from collections.abc import Mapping, Sequence
from typing import Self

from etils import epath

from capo_jax import storage
from capo_jax.compute.topologies import GIB, Topology
from capo_jax.compute.tpus import TPUS
from capo_jax.data.builders import NAMES
from capo_jax.errors import CapoError
from capo_jax.launch.requirements import Hardware
from capo_jax.settings import registry, user_files
from capo_jax.settings.config import config_path
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.fingerprints import SOURCE_KEYS
from capo_jax.workdir.folder import Workdir

_SECRETS = ("HF_TOKEN", "WANDB_API_KEY", "WANDB_BASE_URL")
_BOOT_DISK_ROOM = 70 * GIB  # Of 100, after the system and our environment.
_CPUS_PER_GPU, _GIB_PER_GPU = 4, 48
_IN_USE = "/tmp/capo-in-use"  # On each TPU worker.
_IDLE_SECONDS = 3600  # Time enough to copy the bundle to every worker of a large slice.
_ALPHA_FLAGS = "autocheckpoint-enabled best-effort boot-disk max-run-duration provisioning-model reservation"
_GCLOUD_FLAGS = {
    "COMMON_FLAGS": "account access-token-file billing-project configuration impersonate-service-account",
    "SSH_FLAGS": "internal-ip ssh-key-file strict-host-key-checking force-key-file-overwrite plain",
}


@dataclasses.dataclass(frozen=True)
class Launch:
    """`files` are written, and then `runner` is given `script`, which is one of them."""

    runner: str
    script: epath.Path
    files: Mapping[epath.Path, str]


def fill(name: str, settings: Mapping[str, object], directives: Sequence[str] = ()) -> str:
    def assignment(key: str, value: object) -> str:
        return f"{key}=({shlex.join(value)})" if isinstance(value, list) else f"{key}={shlex.quote(str(value))}"

    template = importlib.resources.files("capo_jax.launch").joinpath(name).read_text()
    before, _, after = template.partition("# SETTINGS\n")
    before = "".join(line for line in before.splitlines(keepends=True) if "the next line" not in line)
    return (
        before + "".join(f"{line}\n" for line in [*directives, *map(assignment, settings, settings.values())]) + after
    )


@dataclasses.dataclass(frozen=True)
class Sweep:
    """`frozen` is the sweep.json that jobs are given. It carries the user's files, if its cells need them."""

    workdir: Workdir
    frozen: str

    @classmethod
    def of(cls, workdir: Workdir, config: str) -> Self:
        settings = [cell.settings for cell in workdir.cells]
        for own in settings:
            registry.describe(registry.used(own))  # This imports the modules that functions import in their bodies.
        files = user_files.pack(config_path(config), registry.code(settings))
        return cls(workdir, storage.as_json(json.loads(workdir.as_json()) | files))

    @property
    def folder(self) -> epath.Path:
        """Named by the sweep, so that a later launch never changes what queued jobs will run."""
        root = self.workdir.root
        parent = epath.Path(storage.cache_folder("launch")) if storage.is_remote(root) else root / "launch"
        return parent / storage.digest([str(root), self.frozen])

    @property
    def command(self) -> list[str]:
        frozen = self.folder / "sweep.json"
        return [sys.executable, "-m", "capo_jax", "sweep", "--config", str(frozen), "--workdir", str(self.workdir.root)]

    def folder_for(self, cells: Sequence[Cell]) -> epath.Path:
        """For the scripts of a launch that takes only `cells`."""
        is_whole = len(cells) == len(self.workdir.cells)
        return self.folder / ("" if is_whole else storage.digest([cell.id for cell in cells]))


def slurm_options(hardware: Hardware) -> dict[str, object]:
    """sbatch's, by their long names."""
    options: dict[str, object] = {"nodes": 1, "cpus-per-task": hardware.cpus, "partition": hardware.partition}
    options["mem"] = hardware.memory_gib and f"{hardware.memory_gib}G"
    if not (topology := hardware.topology):
        return options
    nodes = math.ceil(topology.chips / hardware.per_node)
    if not topology.is_gpu:
        raise CapoError(f"hardware.devices is {topology.name}, a TPU slice, which is for `capo launch tpu`.")
    if topology.chips % nodes:
        raise CapoError(
            f"{topology.name} does not divide evenly among nodes with hardware.per_node={hardware.per_node}."
        )
    return options | {"nodes": nodes, "gres": f"gpu:{topology.chips // nodes}"}


def _numbers(cells: Sequence[Cell]) -> str:
    return ",".join(str(cell.number) for cell in cells)


def _gpus_on_a_node(options: Mapping[str, object], extra: Sequence[str]) -> int:
    """However they were asked for. Where that gives no count for a node, it is 1."""
    asked = " ".join([f"--gres={options.get('gres')}", *extra])
    found = re.findall(r"(?:--gres[= ]\S*gpu\b|--gpus-per-(?:node|task))\S*?(?:[:=](\d+))?(?:[ ,]|$)", asked)
    return int(found[-1] or 1) if found else int(bool(re.search(r"--gpus\b| -G", asked)))


def _with_host_for(gpus: int, options: Mapping[str, object], extra: Sequence[str]) -> dict[str, object]:
    """Unless it is asked for more, Slurm gives a task one core, and often only that core's share of the memory."""
    own = dict(options)
    if not any(word.startswith(("--cpus-per-", "-c")) for word in extra):
        own["cpus-per-task"] = own["cpus-per-task"] or gpus * _CPUS_PER_GPU
    if gpus and not any(re.match(r"--mem(=| |-per-)", word) for word in extra):  # Slurm refuses two of these.
        own["mem"] = own["mem"] or f"{gpus * _GIB_PER_GPU}G"
    return own


def slurm(
    sweep: Sweep,
    cells: Sequence[Cell],
    options: Mapping[str, object],
    extra: Sequence[str],
    parallel: int | None,
    grace: int,
    max_restarts: int,
) -> Launch:
    """`options` are sbatch's, by their long names, and `extra` are more of them as typed."""
    folder, path = sweep.folder, sweep.folder_for(cells) / "job.sh"
    options = _with_host_for(gpus := _gpus_on_a_node(options, extra), options, extra)
    tasks = f"0-{len(cells) - 1}" if [c.number for c in cells] == list(range(len(cells))) else _numbers(cells)
    fixed = {
        "job-name": sweep.workdir.name,
        "array": tasks + (f"%{parallel}" if parallel else ""),
        "ntasks-per-node": 1,
        "signal": f"TERM@{grace}",
        "open-mode": "append",
        "output": str(folder).replace("%", "%%") + "/cell-%a.log",
    }
    words = ["--requeue", *(f"--{name}={value}" for name, value in (fixed | dict(options)).items() if value), *extra]
    if unsafe := next((word for word in words if re.search(r'[\n\r"\\]', word)), None):
        raise CapoError(f"Slurm cannot take a line break, a double quote or a backslash in {unsafe!r}.")
    directives = ["#SBATCH " + (word if re.fullmatch(r"[\w=:,./%@+-]+", word) else f'"{word}"') for word in words]
    settings = {"COMMAND": sweep.command, "MAX_RESTARTS": max_restarts, "HAS_GPUS": "1" if gpus else ""}
    script = fill("slurm.sh", settings, directives)
    return Launch("sbatch", path, {folder / "sweep.json": sweep.frozen, path: script})


def wandb(sweep: Sweep, cells: Sequence[Cell]) -> Launch:
    """The W&B sweep has one parameter, the cell, so zipped axes and settings for each size carry over."""
    folder, settings = sweep.folder_for(cells), cells[0].settings
    grid = {
        "name": sweep.workdir.name,
        "project": settings["wandb.project"],
        **({"entity": settings["wandb.entity"]} if settings["wandb.entity"] else {}),
        "method": "grid",
        "parameters": {"cell": {"values": [cell.number for cell in cells]}},
        "command": [*sweep.command, "${args}"],
    }
    script = fill("wandb.sh", {"WANDB": [sys.executable, "-m", "wandb"], "SWEEP_FILE": folder / "wandb.yaml"})
    files = {folder / "wandb.yaml": json.dumps(grid, indent=2) + "\n", folder / "agent.sh": script}  # JSON is YAML.
    return Launch("bash", folder / "agent.sh", {sweep.folder / "sweep.json": sweep.frozen, **files})


def tpu(
    sweep: Sweep,
    cells: Sequence[Cell],
    topology: Topology | None,
    settings: Mapping[str, object],
    weight_bytes: int,
) -> Launch:
    """`settings` are those of launch/tpu.sh that the user chooses."""
    workdir = sweep.workdir
    if not topology or topology.is_gpu:
        raise CapoError(f"Cell {cells[0].number} has no TPU slice. Give --topology, or set hardware.devices.")
    if not str(workdir.root).startswith("gs://"):
        raise CapoError(f"A slice's disks go with it, so --workdir must be a gs:// path, not {workdir.root}.")
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", str(settings["NAME"])):
        raise CapoError(f"--name takes lower-case letters, digits and hyphens, not {settings['NAME']!r}.")
    for name in {cell.settings["model.name"] for cell in cells}:
        if os.path.isdir(os.path.expanduser(name)):
            raise CapoError(
                f"The model {name} is a folder on this machine, which TPU workers cannot read. Use a hub name."
            )
    for source in {cell.settings[key] for cell in cells for key in (*SOURCE_KEYS, "data.metadata", "fairness.swaps")}:
        if os.path.exists(os.path.expanduser(source)) and source not in NAMES:
            raise CapoError(f"The data {source} is on this machine, which TPU workers cannot read. Copy it to gs://.")
    folder, chip = sweep.folder_for(cells), TPUS[topology.prefix]
    own = {"ACCELERATOR": chip.accelerator_type(topology.chips), "RUNTIME": settings["RUNTIME"] or chip.runtime}
    script = fill("tpu.sh", {**settings, **own, "BUNDLE": folder / "bundle.tar", "GUARD": folder / "guard.sh"})
    place = {key: settings[key] for key in ("NAME", "PROJECT", "ZONE", "POLL_SECONDS")}
    guard = fill("tpu_guard.sh", {**place, "IN_USE": _IN_USE, "IDLE_SECONDS": _IDLE_SECONDS})
    worker = fill(
        "tpu_worker.sh",
        {
            "WORKDIR": workdir.root,
            "IN_USE": _IN_USE,
            "CELLS": [] if len(cells) == len(workdir.cells) else ["--cell", ",".join(cell.id for cell in cells)],
            "MODELS": _place_for_models(topology, weight_bytes),
            "PYTHON_VERSION": "{}.{}".format(*sys.version_info),
        },
    )
    files = {
        "sweep.json": sweep.frozen,
        "requirements.txt": _requirements(),
        "worker.sh": worker,
        "guard.sh": guard,
        "tpu.sh": script,
    }
    return Launch("bash", folder / "tpu.sh", {folder / name: text for name, text in files.items()})


def _place_for_models(topology: Topology, weight_bytes: int) -> str:
    """Each worker downloads them whole: to its boot disk, or else to /dev/shm, which may take half of its memory."""
    if weight_bytes <= _BOOT_DISK_ROOM:
        return "huggingface"
    room = max(_BOOT_DISK_ROOM, TPUS[topology.prefix].host_memory * min(topology.chips, 4) / 2)
    if weight_bytes > room:
        raise CapoError(
            f"The models take {weight_bytes / GIB:.0f} GiB, and a worker of {topology.name} has room for "
            f"{room / GIB:.0f}. Launch fewer at a time with --cell, or take a v5p or v6e slice."
        )
    return "/dev/shm/huggingface"


def sort_gcloud_flags(flags: Sequence[str]) -> dict[str, list[str]]:
    """Into those for every call, those for reaching the workers, and the rest, which are for the request."""
    kinds = {f"--{name}": kind for kind, names in _GCLOUD_FLAGS.items() for name in names.split()}
    found: dict[str, list[str]] = {kind: [] for kind in (*_GCLOUD_FLAGS, "CREATE_FLAGS")}
    kind = "CREATE_FLAGS"
    for word in flags:  # A value can be a word of its own.
        kind = kinds.get(word.partition("=")[0], "CREATE_FLAGS") if word.startswith("-") else kind
        found[kind].append(word)
    names = {word.partition("=")[0].removeprefix("--") for word in found["CREATE_FLAGS"]}
    if "metadata-from-file" in names or any("startup-script" in word for word in flags):
        raise CapoError(
            "--gcloud cannot take --metadata-from-file or a startup-script. The launcher's own startup script, which "
            "gives back an abandoned slice, would be lost. Give other metadata with --gcloud=--metadata=KEY=VALUE."
        )
    return found | {"CREATE_TRACK": ["alpha"] if names.intersection(_ALPHA_FLAGS.split()) else []}


def write_bundle(launch: Launch) -> pathlib.Path:
    """This very code and the launch's files, for TPU workers. It holds tokens, so delete it afterwards."""
    path = pathlib.Path(launch.script.parent / "bundle.tar")
    secrets = "".join(f"{name}={shlex.quote(os.environ[name])}\n" for name in _SECRETS if name in os.environ).encode()
    with (
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file,
        tarfile.open(fileobj=file, mode="w") as bundle,
    ):
        for package in ("capo_jax", "capo_jax.configs"):
            source = str(importlib.resources.files(package))
            bundle.add(source, package.replace(".", "/"), filter=lambda m: None if "__pycache__" in m.name else m)
        for member in launch.files:
            bundle.add(member, member.name)
        entry = tarfile.TarInfo("secrets.env")
        entry.size, entry.mode = len(secrets), 0o600
        bundle.addfile(entry, io.BytesIO(secrets))
    return path


def _requirements() -> str:
    """Our dependencies at the versions installed here, so that a restart installs the same again."""
    lines = []
    for requirement in importlib.metadata.requires("capo_jax") or []:
        if "extra ==" not in requirement:
            name = re.split(r"[<>=~!]", requirement)[0]
            lines.append(f"{'jax[tpu]' if name == 'jax' else name}=={importlib.metadata.version(name.split('[')[0])}")
    return "\n".join([*lines, "gcsfs", ""])
