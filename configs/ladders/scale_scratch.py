"""Five sizes of Llama trained from scratch on the synthetic corpus."""

from capo_jax.configs.ladders import TUNED
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("quickstart", TUNED)


def get_sweep() -> list[dict]:
    sizes = axis("model.name", ["llama-nano", "llama-micro", "llama-tiny", "llama-3m", "llama-10m"])
    return grid(sizes, axis("seed", range(3)))
