"""Qwen3: Llama, with an RMSNorm on each head's queries and keys."""

import dataclasses

from capo_jax.models.architecture import Architecture
from capo_jax.models.families.llama import Llama
from capo_jax.models.families.qwen2 import qwen_windows


class Qwen3(Llama):
    CLASS = "Qwen3ForCausalLM"

    @staticmethod
    def read_config(config: dict) -> Architecture:
        defaults = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128}
        return dataclasses.replace(Llama.read_config(defaults | config), qk_norm=True, windows=qwen_windows(config))
