"""What a reward is measured against, with the two methods that lean on the pooled model."""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", {"methods": ("sft", "sft_continued", "sft_shrunk", "capo", "capo_nce")})


def get_sweep() -> list[dict]:
    return axis("capo.reference", ["sft", "pooled", "none"])
