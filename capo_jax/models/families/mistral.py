"""Mistral: Llama, with a sliding window."""

import dataclasses

from capo_jax.models.architecture import Architecture, read_windows
from capo_jax.models.families.llama import Llama


class Mistral(Llama):
    CLASS = "MistralForCausalLM"

    @staticmethod
    def read_config(config: dict) -> Architecture:
        defaults = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
        windows = read_windows(config, config.get("sliding_window", 4096), lambda _: True)
        return dataclasses.replace(Llama.read_config(defaults | config), windows=windows)
