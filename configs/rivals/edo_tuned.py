"""Ensembles of six fine-tuned MiniLMs against one: ConvAbuse's last turns, or as a sweep HS-Brexit too."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config

BREXIT = {"data.source": "hs-brexit", "data.template": ""}


def get_config() -> ConfigDict:
    ensembles = [f"{kind}_{members}" for members in ("random", "per_annotator") for kind in ("uniform", "wel", "edo")]
    encoder = {"model.name": "sentence-transformers/all-MiniLM-L6-v2", "encoder.learning_rate": 3e-4}
    texts = {"data.template": "{user}", "encoder.max_tokens": 64}
    head = {"classifier.learning_rate": 1e-3, "classifier.epochs": 3.0}
    methods = {"methods": ("train_mean", "soft_ce", *ensembles), "edo.members": 6}
    return load_config("edo", encoder | texts | head | methods)


def get_sweep() -> list[dict]:
    """One `soft_ce` model tries three rates, and the ensembles have the best on dev."""
    alone = {"methods": ("train_mean", "soft_ce")}
    rates = grid([{}, BREXIT], [alone], axis("encoder.learning_rate", [3e-5, 1e-4, 3e-4]))
    return rates + grid([{}, BREXIT | {"encoder.learning_rate": 1e-4}], axis("edo.balanced", [True, False]))
