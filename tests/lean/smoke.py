"""`smoke` with the fewest steps, for the tests that are not about the defaults."""

import capo_jax


def get_config():
    settings = {"methods": ("sft", "capo"), "sft.init": "base", "sft.epochs": 4, "train.keep": "last"}
    return capo_jax.load_config("smoke", settings)
