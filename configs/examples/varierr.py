"""CAPO and its controls on VariErrNLI, with SmolLM2-135M-Instruct and one LoRA adapter for each annotator."""

from ml_collections import ConfigDict

from capo_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "varierr"
    config.eval.splits = ("dev", "test")
    config.eval.encoder = "sentence-transformers/all-MiniLM-L6-v2"
    return config
