"""Two sizes and two values of beta, offline and in a few minutes. Each size trains SFT once."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    settings = {"data.max_items": 32, "data.annotators": ("Ann1", "Ann2"), "train.checkpoint_every": 100}
    return load_config("smoke", settings)


def get_sweep() -> list[dict]:
    return grid(axis("model.name", ["llama-nano", "llama-micro"]), axis("capo.beta", [0.1, 0.5]))
