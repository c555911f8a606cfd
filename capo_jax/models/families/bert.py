"""BERT: a bidirectional encoder with LayerNorm after each residual."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from capo_jax.models.architecture import Architecture, require
from capo_jax.models.attention import KVCache, Past, attend, split_heads
from capo_jax.models.layers import Embedding, Linear, Norm, embed
from capo_jax.models.transformer import TokenLayout, Transformer


class Block(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x_BTD: jax.Array, mask_BTS: jax.Array, _: None) -> tuple[jax.Array, None]:
        arch = self.arch

        def linear(name: str, features: int, *axes: str) -> Linear:
            return Linear(features, (axes[0], axes[1]), use_bias=True, name=name)

        q_BNTH, k_BNTH, v_BNTH = (
            split_heads(linear(f"attention.self.{name}", arch.width, "heads", "embed")(x_BTD), arch.heads)
            for name in ("query", "key", "value")
        )
        h_BTD = attend(q_BNTH * arch.head_width**-0.5, KVCache(k_BNTH, v_BNTH), None, mask_BTS, causal=False)
        x_BTD += linear("attention.output.dense", arch.width, "embed", "heads")(h_BTD)
        x_BTD = Norm(arch.norm_epsilon, centred=True, name="attention.output.LayerNorm")(x_BTD)

        h_BTF = nn.gelu(linear("intermediate.dense", arch.mlp_width, "mlp", "embed")(x_BTD), approximate=False)
        x_BTD += linear("output.dense", arch.width, "embed", "mlp")(h_BTF)
        return Norm(arch.norm_epsilon, centred=True, name="output.LayerNorm")(x_BTD), None


class Bert(Transformer):
    PREFIX = "bert."
    STACK = "encoder.layer"
    TABLES = tuple(f"embeddings.{name}_embeddings" for name in ("word", "position", "token_type"))
    IGNORED = r"(pooler|cls)\..*|embeddings\.position_ids"
    FIRST_POSITION: ClassVar[int] = 0
    SEGMENTS: ClassVar[int] = 2

    @nn.compact
    def __call__(self, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None) -> tuple[jax.Array, None]:
        arch = self.arch
        sizes = (arch.vocab_size, arch.max_positions + self.FIRST_POSITION, self.SEGMENTS)
        ids = (tokens_BT, layout.positions_BT + self.FIRST_POSITION, jnp.zeros_like(tokens_BT))
        words, positions, segments = (
            embed(Embedding(size, arch.width, name=name)(), ids_BT, self.dtype)
            for name, size, ids_BT in zip(self.TABLES, sizes, ids, strict=True)
        )
        x_BTD = Norm(arch.norm_epsilon, centred=True, name="embeddings.LayerNorm")(words + positions + segments)
        return self.stack(Block)(x_BTD, layout.mask_BTS, None)

    @classmethod
    def read_config(cls, config: dict) -> Architecture:
        require(config, "hidden_act", "gelu")
        require(config, "position_embedding_type", "absolute")
        require(config, "type_vocab_size", cls.SEGMENTS)
        width, heads = config["hidden_size"], config["num_attention_heads"]
        return Architecture(
            vocab_size=config["vocab_size"],
            max_positions=config["max_position_embeddings"] - cls.FIRST_POSITION,
            layers=config["num_hidden_layers"],
            width=width,
            mlp_width=config["intermediate_size"],
            heads=heads,
            kv_heads=heads,
            head_width=width // heads,
            norm_epsilon=config.get("layer_norm_eps", 1e-12),
        )
