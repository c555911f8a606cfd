"""Llama: RMSNorm, rotary positions, grouped key-value heads and a gated MLP."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from capo_jax.models.architecture import Architecture, require
from capo_jax.models.attention import KVCache, Past, attend, split_heads
from capo_jax.models.layers import Embedding, Linear, Norm, embed
from capo_jax.models.rope import read_rope, rotate, rotation
from capo_jax.models.transformer import TokenLayout, Transformer


class Block(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, shared: tuple, past: Past | None, window: jax.Array | None
    ) -> tuple[jax.Array, KVCache]:
        arch, (layout, turn) = self.arch, shared
        mask_BTS = layout.within(window)

        def project(name: str, heads: int) -> jax.Array:
            width, path = heads * arch.head_width, f"self_attn.{name}_proj"
            linear = Linear(width, ("heads", "embed"), arch.qkv_bias, unrounded=name != "v", name=path)
            return split_heads(linear(h_BTD), heads)

        def rotated(name: str, heads: int) -> jax.Array:
            x_BNTH = project(name, heads)
            if arch.qk_norm:
                x_BNTH = Norm(arch.norm_epsilon, name=f"self_attn.{name}_norm")(x_BNTH)
            return rotate(x_BNTH, *turn)

        h_BTD = Norm(arch.norm_epsilon, name="input_layernorm")(x_BTD)
        q_BNTH = rotated("q", arch.heads) * arch.head_width**-0.5
        own = KVCache(rotated("k", arch.kv_heads), project("v", arch.kv_heads))
        x_BTD += Linear(arch.width, ("embed", "heads"), name="self_attn.o_proj")(attend(q_BNTH, own, past, mask_BTS))

        h_BTD = Norm(arch.norm_epsilon, name="post_attention_layernorm")(x_BTD)
        gate_BTF = Linear(arch.mlp_width, ("mlp", "embed"), name="mlp.gate_proj")(h_BTD)
        up_BTF = Linear(arch.mlp_width, ("mlp", "embed"), name="mlp.up_proj")(h_BTD)
        return x_BTD + Linear(arch.width, ("embed", "mlp"), name="mlp.down_proj")(nn.silu(gate_BTF) * up_BTF), own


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
        x_BTD, cache = self.stack(Block)(x_BTD, (layout, rotation(arch, layout.positions_BT)), past, windows)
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
            **read_rope(config),
        )
