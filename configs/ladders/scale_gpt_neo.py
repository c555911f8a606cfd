"""GPT-Neo from 125M to 2.7B on VariErrNLI."""

from capo_jax.configs.ladders import TUNED
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", TUNED)


def get_sweep() -> list[dict]:
    sizes = axis("model.name", [f"EleutherAI/gpt-neo-{size}" for size in ("125m", "1.3B", "2.7B")])
    return grid(sizes, axis("seed", range(3)))
