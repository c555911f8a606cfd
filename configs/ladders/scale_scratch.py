"""Five sizes of Llama trained from scratch on the synthetic corpus, with the learning rate chosen on dev."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("quickstart", {"eval.splits": ("dev", "test")})


def get_sweep() -> list[dict]:
    sizes = axis("model.name", ["llama-nano", "llama-micro", "llama-tiny", "llama-3m", "llama-10m"])
    return grid(sizes, axis("sft.learning_rate", [3e-4, 1e-3, 4e-3]))
