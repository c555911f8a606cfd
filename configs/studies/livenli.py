"""LiveNLI's crowd of 48, with Pythia-14m: one adapter each, against one shared model."""

from ml_collections import ConfigDict

from capo_jax import load_config


def get_config() -> ConfigDict:
    data = {"data.source": "livenli", "data.folds": 5, "capo.max_contrasts": 3}  # A fifth of the items are test.
    model = {"model.name": "EleutherAI/pythia-14m", "model.dtype": "float32", "eval.encoder": ""}
    methods = ("sft_pooled", "sft", "capo", "sft_shared", "capo_shared")
    scoring = {"eval.splits": ("test",), "eval.samples": 2}
    return load_config("varierr", data | model | scoring | {"methods": methods})
