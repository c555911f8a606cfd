"""Llama from 135M to 8B on VariErrNLI. The meta-llama models are gated."""

from capo_jax.configs.ladders import TUNED
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", TUNED)


def get_sweep() -> list[dict]:
    ungated = axis("model.name", [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")])
    gated = ("Llama-3.2-1B", "Llama-3.2-3B", "Llama-2-7b-hf", "Llama-3.1-8B")
    large = axis("model.name", [f"meta-llama/{name}" for name in gated])
    return grid(ungated + large, axis("seed", range(3)))
