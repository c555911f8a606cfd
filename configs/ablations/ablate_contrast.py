"""The contrast policies. `near` needs a scale, which only Paraphrase has."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr")


def get_sweep() -> list[dict]:
    policies = axis("capo.contrast", ["any", "same_label", "different_label"])
    near = {"data.source": "paraphrase", "capo.contrast": "near"}
    return [*grid(axis("data.source", ["varierr", "paraphrase"]), policies), near]
