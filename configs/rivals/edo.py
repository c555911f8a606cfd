"""Soft labels and ensembles on frozen BERT-base: ConvAbuse, or as a sweep all four sets of LeWiDi 2023."""

from ml_collections import ConfigDict

from capo_jax import axis, default_config, grid


def get_config() -> ConfigDict:
    config = default_config()
    weightings = ("uniform", "top5", "wel", "edo")
    ensembles = [f"{weighting}_{members}" for members in ("random", "per_annotator") for weighting in weightings]
    config.methods = ("train_mean", "majority_vote", "soft_ce", "soft_md", "soft_bce", *ensembles)
    config.data.source = "convabuse"
    config.model.name = "google-bert/bert-base-uncased"
    config.eval.splits = ("dev", "test")
    config.train.checkpoint_every = 2000
    config.train.eval_every = 500
    return config


def get_sweep() -> list[dict]:
    arabic = {"data.source": "armis", "model.name": "google-bert/bert-base-multilingual-cased"}
    small = grid([arabic, {"data.source": "hs-brexit"}], axis("classifier.learning_rate", [1e-4, 3e-4, 1e-3]))
    large = grid(
        axis("data.source", ["convabuse", "md-agreement"]), axis("classifier.learning_rate", [3e-5, 1e-4, 3e-4])
    )
    return small + large
