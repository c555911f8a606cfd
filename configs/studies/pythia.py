"""Questions 1 and 2 of `scale_puns`, by the same measures, on the four annotators of the paper's own VariErrNLI."""

from capo_jax.configs.ladders import pythias
from capo_jax.configs.studies import BOTH_WAYS, RECIPE
from ml_collections import ConfigDict

from capo_jax import grid, load_config


def get_config() -> ConfigDict:
    data = {"data.per_annotator": 100, "eval.per_annotator": 0, "tune.annotators": ("Ann1", "Ann2")}
    return load_config("varierr", RECIPE | data)


def get_sweep() -> list[dict]:
    return grid(pythias("14m", "31m", "70m", "160m"), BOTH_WAYS)
