"""Other people's responses as contrasts, against the model's own samples. An item has three other people."""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", {"capo.samples": 3})


def get_sweep() -> list[dict]:
    return axis("capo.contrast_source", ["people", "samples", "both"])
