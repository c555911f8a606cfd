"""From `--config` and its overrides to checked settings."""

import argparse

from ml_collections import ConfigDict

from capo_jax.errors import CapoError
from capo_jax.settings.config import Settings, load_config, parse_override, read_config_file
from capo_jax.sweeps.experiment import validate
from capo_jax.sweeps.sweeps import plan_sweep
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir


def overrides_of(args: argparse.Namespace) -> Settings:
    return {key: parse_override(key, text) for key, text in args.overrides.items()}


def workdir_of(args: argparse.Namespace) -> Workdir:
    """Every cell of the config, checked. Nothing is written."""
    if not (getattr(args, "workdir", ".") or args.dry_run):
        raise CapoError("Give --workdir. Only a dry run can do without.")
    return plan_sweep(read_config_file(args.config), overrides_of(args), getattr(args, "workdir", None) or ".")


def cells_of(planned: Workdir, args: argparse.Namespace) -> list[Cell]:
    """Those that `--cell` names, or all."""
    return [planned.cell(index) for index in args.cells] if args.cells else list(planned.cells)


def config_of(args: argparse.Namespace) -> ConfigDict:
    config = load_config(args.config, overrides_of(args))
    validate(config)
    return config
