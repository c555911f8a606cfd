"""The label before the explanation, or after it."""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    return load_config("varierr")


def get_sweep() -> list[dict]:
    return axis("data.order", ["label_first", "explanation_first"])
