"""Llama: RMSNorm, rotary positions, grouped key-value heads and a gated MLP."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from capo_jax.models.architecture import Architecture, require
from capo_jax.models.attention import KVCache, Mask, Past, attend, split_heads
from capo_jax.models.layers import Embedding, Linear, Norm, embed
from capo_jax.models.rope import read_rope, rope_settings, rotate, rotation
from capo_jax.models.transformer import TokenLayout, Transformer


class Block(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, shared: tuple, past: Past | None, window: jax.Array | None
    ) -> tuple[jax.Array, KVCache]:
        layout, turn = shared
        h_BTD, own = self.attention(self.norm("input_layernorm", x_BTD), turn, past, layout.within(window))
        x_BTD += h_BTD
        return x_BTD + self.mlp(self.norm("post_attention_layernorm", x_BTD), nn.silu), own

    @nn.nowrap
    def norm(self, name: str, x: jax.Array) -> jax.Array:
        return Norm(self.arch.norm_epsilon, name=name)(x)

    @nn.nowrap
    def attention(self, x_BTD: jax.Array, turn: tuple, past: Past | None, mask_BTS: Mask) -> tuple[jax.Array, KVCache]:
        arch = self.arch

        def project(name: str, heads: int) -> jax.Array:
            width, path = heads * arch.head_width, f"self_attn.{name}_proj"
            linear = Linear(width, ("heads", "embed"), arch.qkv_bias, unrounded=name != "v", name=path)
            return split_heads(linear(x_BTD), heads)

        def rotated(name: str, heads: int) -> jax.Array:
            x_BNTH = project(name, heads)
            return rotate(self.norm(f"self_attn.{name}_norm", x_BNTH) if arch.qk_norm else x_BNTH, *turn)

        q_BNTH = rotated("q", arch.heads) * (arch.query_scale or arch.head_width**-0.5)
        own = KVCache(rotated("k", arch.kv_heads), project("v", arch.kv_heads))
        return Linear(arch.width, ("embed", "heads"), name="self_attn.o_proj")(attend(q_BNTH, own, past, mask_BTS)), own

    @nn.nowrap
    def mlp(self, x_BTD: jax.Array, activation: Callable[[jax.Array], jax.Array]) -> jax.Array:
        gate_BTF = Linear(self.arch.mlp_width, ("mlp", "embed"), name="mlp.gate_proj")(x_BTD)
        up_BTF = Linear(self.arch.mlp_width, ("mlp", "embed"), name="mlp.up_proj")(x_BTD)
        return Linear(self.arch.width, ("embed", "mlp"), name="mlp.down_proj")(activation(gate_BTF) * up_BTF)


class Llama(Transformer):
    CLASS = "LlamaForCausalLM"
    PREFIX = "model."
    STACK = "layers"
    LAST_NORM = "norm"
    TABLES = ("embed_tokens",)
    IGNORED = r".*rotary_emb\.inv_freq"

    @nn.compact
    def __call__(
        self, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None
    ) -> tuple[jax.Array, KVCache]:
        arch = self.arch
        table_VD = Embedding(arch.vocab_size, arch.width, "vocab", name="embed_tokens")()
        x_BTD = embed(table_VD, tokens_BT, self.dtype, layout.soft_BTD)
        windows = jnp.array(arch.windows) if arch.windows else None
        turn = rotation(arch.rope, arch.head_width, layout.positions_BT)
        x_BTD, cache = self.stack(Block)(x_BTD, (layout, turn), past, windows)
        self.declare_head()
        return Norm(arch.norm_epsilon, name=self.LAST_NORM)(x_BTD), cache

    @staticmethod
    def read_config(config: dict) -> Architecture:
        require(config, "hidden_act", "silu")
        require(config, "attention_bias", False)
        require(config, "mlp_bias", False)
        heads = config["num_attention_heads"]
        return Architecture(
            vocab_size=config["vocab_size"],
            max_positions=config.get("max_position_embeddings", 2048),
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=config.get("head_dim") or config["hidden_size"] // heads,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            tied_head=config.get("tie_word_embeddings", False),
            rope=read_rope(rope_settings(config), config.get("rope_theta", 10_000)),
        )
