"""Llama from 135M to 8B on VariErrNLI. The meta-llama models are gated."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    config = load_config("varierr")
    config.methods = ("sft", "sft_continued", "sft_matched", "capo")
    config.eval.splits = ("dev", "test")
    config.report.select = "energy_score"
    return config


def get_sweep() -> list[dict]:
    small = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
    large = [f"meta-llama/{name}" for name in ("Llama-3.2-1B", "Llama-3.2-3B", "Llama-2-7b-hf", "Llama-3.1-8B")]
    sizes = axis("model.name", small) + grid(
        axis("model.name", large), [{"sft.learning_rate": 2e-4, "model.remat": True}]
    )
    return grid(sizes, axis("seed", range(3)))
