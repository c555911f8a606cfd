"""Nested shares of the training items."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    config = load_config("varierr")
    config.methods = ("sft", "sft_continued", "sft_matched", "capo")
    config.eval.splits = ("dev", "test")
    config.report.select = "energy_score"
    return config


def get_sweep() -> list[dict]:
    return grid(axis("data.train_fraction", [0.125, 0.25, 0.5, 1.0]), axis("seed", range(3)))
