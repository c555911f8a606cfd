"""From `--config` and its overrides to checked settings."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from capo_jax.errors import CapoError
from capo_jax.settings.config import load_config, parse_overrides, read_config_file
from capo_jax.sweeps.experiment import validate
from capo_jax.sweeps.sweeps import plan_sweep
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir


def workdir_of(config: str, overrides: Sequence[str], workdir: str | None = ".", dry_run: bool = False) -> Workdir:
    """Every cell of the config, checked. Nothing is written."""
    if not (workdir or dry_run):
        raise CapoError("Give --workdir. Only a dry run can do without.")
    return plan_sweep(read_config_file(config), parse_overrides(overrides), workdir or ".")


def cells_of(planned: Workdir, numbers: Sequence[int] | None) -> list[Cell]:
    """Those that `--cell` names, or all."""
    return [planned.cell(index) for index in numbers] if numbers else list(planned.cells)


def config_of(name: str, overrides: Sequence[str]) -> ConfigDict:
    config = load_config(name, parse_overrides(overrides))
    validate(config)
    return config
