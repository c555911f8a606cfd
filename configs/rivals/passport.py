"""User Passport and its annotator-blind twin on a frozen MiniLM: VariErrNLI, or as a sweep Paraphrase too."""

from ml_collections import ConfigDict

from capo_jax import axis, default_config, grid


def get_config() -> ConfigDict:
    config = default_config()
    config.methods = ("train_mean", "soft_bce", "passport_blind", "passport")
    config.data.source = "varierr"
    config.model.name = "sentence-transformers/all-MiniLM-L6-v2"
    config.eval.splits = ("dev", "test")
    config.train.checkpoint_every = 2000
    return config


def get_sweep() -> list[dict]:
    rates = axis("classifier.learning_rate", [1e-4, 3e-4, 1e-3, 3e-3])
    return grid(axis("data.source", ["varierr", "paraphrase"]), rates)
