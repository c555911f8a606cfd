"""User Passport and its blind twin on a fine-tuned MiniLM, and on an encoder that already knows inference."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config

KNOWS_INFERENCE = {"model.name": "cross-encoder/nli-MiniLM2-L6-H768", "encoder.pair": True}


def get_config() -> ConfigDict:
    head = {"classifier.learning_rate": 1e-3, "classifier.epochs": 5.0, "classifier.batch": 16}
    methods = ("train_mean", "passport_blind", "passport")
    return load_config("passport", head | {"encoder.learning_rate": 1e-4, "methods": methods})


def get_sweep() -> list[dict]:
    sources = axis("data.source", ["varierr", "paraphrase"])
    frozen = KNOWS_INFERENCE | {"encoder.learning_rate": 0.0, "classifier.epochs": 10.0}
    tuned = KNOWS_INFERENCE | {"encoder.learning_rate": 2e-5, "classifier.epochs": 3.0}
    return [
        *grid(sources, axis("encoder.learning_rate", [1e-4, 3e-5])),
        *grid(sources, [frozen], axis("classifier.learning_rate", [1e-4, 1e-3])),
        tuned,
    ]
