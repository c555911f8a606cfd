"""User Passport's two explainers beside SFT and CAPO, with the data, model and settings of `scaling`'s first cell."""

from ml_collections import ConfigDict

from capo_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("scaling")
    config.methods = ("sft", "capo", "posthoc", "prefix_bridge")
    config.encoder.name = "sentence-transformers/all-MiniLM-L6-v2"
    config.classifier.learning_rate = 1e-4  # Dev's choice in the `passport` sweep.
    return config
