"""From `--config` and its overrides to checked settings."""

from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.errors import CapoError
from capo_jax.methods.experiment import validate
from capo_jax.settings.config import make_config, parse_overrides, read_config_file
from capo_jax.sweeps.sweeps import plan_sweep
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir


class Chosen(NamedTuple):
    """Every cell of a config, and those that a command is for. They have the numbers that the folder gives them."""

    planned: Workdir
    cells: list[Cell]


def choose(
    config: str,
    overrides: Sequence[str],
    workdir: str | None,
    names: Sequence[int | str] | None = None,
    reads_buckets: bool = True,
) -> Chosen:
    """Checks every cell, and writes nothing. With no `workdir`, the numbers are those of a new folder."""
    planned = plan_sweep(read_config_file(config), parse_overrides(overrides), workdir or ".")
    is_read = workdir and (reads_buckets or not storage.is_remote(workdir))
    folder = Workdir.open_or_new(planned.root) if is_read else Workdir(planned.root, "")
    numbered = planned.numbered_in(folder)
    return Chosen(numbered, planned.chosen(names, folder) if names else list(numbered.cells))


def choose_one(config: str, overrides: Sequence[str], workdir: str | None, number: int | None) -> Cell:
    planned, cells = choose(config, overrides, workdir, None if number is None else [number])
    if len(cells) > 1:
        raise CapoError(
            f"{planned.name} has {len(cells)} cells. Choose one with --cell; `capo sweep --dry-run` lists them."
        )
    return cells[0]


def config_of(name: str, overrides: Sequence[str]) -> ConfigDict:
    config = make_config(read_config_file(name).settings | parse_overrides(overrides))  # The file may add keys.
    validate(config)
    return config
