"""How does what a model learns of a person grow with its size, and with that person's annotations?

The people are the 12 most prolific workers of `arguments`. The measures, fixed before any test figure was read, are
`sft`'s `nll`, its `personal_bits` and its `author_log_loss`, and the law of `nll` in size and data.
"""

from capo_jax.configs.ladders import pythias
from capo_jax.configs.studies import RECIPE
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    settings = {"methods": ("sft_pooled", "sft"), "tune.keys": ("sft.learning_rate",)}
    data = {"data.source": "arguments", "data.min_annotations": 660, "tune.annotators": ("Ann1", "Ann12")}
    return load_config("varierr", RECIPE | settings | data)


def get_sweep() -> list[dict]:
    return grid(pythias("14m", "31m", "70m"), axis("data.per_annotator", [25, 100, 300]))
