"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

import dataclasses

from capo_jax.models.architecture import Architecture, read_windows
from capo_jax.models.families.llama import Llama


class Qwen2(Llama):
    CLASS = "Qwen2ForCausalLM"

    @staticmethod
    def read_config(config: dict) -> Architecture:
        defaults = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}
        return dataclasses.replace(Llama.read_config(defaults | config), qkv_bias=True, windows=qwen_windows(config))


def qwen_windows(config: dict) -> tuple[int, ...]:
    """The first `max_window_layers` layers are those with no window."""
    size = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    return read_windows(config, size, lambda layer: layer >= config.get("max_window_layers", 28))
