"""How many annotations a new person must give. The newcomers are every second of LiveNLI's nine most prolific."""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    methods = ("sft_pooled", "sft_shared", "sft", "adapted_pooled", "adapted_shared")
    newcomers = {"data.annotators": ("w1", "w4", "w6", "w8", "w16"), "adapt.annotations": 20}
    return load_config("livenli", newcomers | {"methods": methods})


def get_sweep() -> list[dict]:
    return axis("adapt.annotations", [5, 10, 20, 40])
