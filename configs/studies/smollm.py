"""Whether another family agrees with `pythia`: CAPO at the same cost, on SmolLM2-135M-Instruct."""

from capo_jax.configs.studies import AT_ONE_COST
from ml_collections import ConfigDict

from capo_jax import load_config


def get_config() -> ConfigDict:
    return load_config("pythia", AT_ONE_COST | {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct"})
