"""GPT-Neo from 125M to 2.7B on VariErrNLI."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config, zipped


def get_config() -> ConfigDict:
    config = load_config("varierr")
    config.methods = ("sft", "sft_continued", "sft_matched", "capo")
    config.eval.splits = ("dev", "test")
    config.report.select = "energy_score"
    return config


def get_sweep() -> list[dict]:
    sizes = zipped(
        axis("model.name", [f"EleutherAI/gpt-neo-{size}" for size in ("125m", "1.3B", "2.7B")]),
        axis("sft.learning_rate", [5e-4, 2e-4, 2e-4]),
    )
    return grid(sizes, axis("seed", range(3)))
