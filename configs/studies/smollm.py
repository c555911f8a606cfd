"""Whether another family agrees with `pythia`: the same recipe and comparisons, on SmolLM2-135M-Instruct."""

from capo_jax.configs.studies.pythia import CURVES
from ml_collections import ConfigDict

from capo_jax import load_config


def get_config() -> ConfigDict:
    return load_config("pythia", {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", **CURVES})
