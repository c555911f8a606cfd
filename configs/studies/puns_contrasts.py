"""Do other people's responses make better contrasts than the model's own samples? It is `scale_puns` at one cost.

The measures, fixed before any test figure was read, are CAPO's `attribution`, `author_log_loss` and `nll`.
"""

from capo_jax.configs.studies import AT_ONE_COST
from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    return load_config("scale_puns", AT_ONE_COST | {"model.name": "EleutherAI/pythia-31m", "capo.samples": 2})


def get_sweep() -> list[dict]:
    return axis("capo.contrast_source", ["people", "samples"])
