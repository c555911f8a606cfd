"""The preference losses. SimPO's reward is per token, so its beta is larger."""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    return load_config("varierr")


def get_sweep() -> list[dict]:
    return [*axis("capo.loss", ["pairwise", "softmax", "ipo", "token_dpo"]), {"capo.loss": "simpo", "capo.beta": 2.0}]
