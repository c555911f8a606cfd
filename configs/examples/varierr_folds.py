"""Five-fold cross-validation grouped by context, so that every item of VariErrNLI is tested once."""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    config = load_config("varierr")
    config.data.folds = 5
    config.eval.splits = ("test",)
    return config


def get_sweep() -> list[dict]:
    return axis("data.fold", range(5))
