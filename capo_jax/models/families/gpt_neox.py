"""GPT-NeoX (Pythia): LayerNorm, rotary positions on a part of each head, and attention beside or before the MLP."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from capo_jax.models.architecture import Architecture, require
from capo_jax.models.attention import KVCache, Past, attend, split_heads
from capo_jax.models.layers import Embedding, Linear, Norm, embed
from capo_jax.models.rope import read_rope, rope_settings, rotate, rotation
from capo_jax.models.transformer import TokenLayout, Transformer


class Block(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x_BTD: jax.Array, shared: tuple[jax.Array, ...], past: Past | None) -> tuple[jax.Array, KVCache]:
        arch, (mask_BTS, *turn) = self.arch, shared

        def linear(name: str, features: int, *axes: str, unrounded: bool = False) -> Linear:
            return Linear(features, (axes[0], axes[1]), use_bias=True, unrounded=unrounded, name=name)

        h_BTD = Norm(arch.norm_epsilon, centred=True, name="input_layernorm")(x_BTD)
        # The fused matrix holds the first head's query, key and value, then the second head's.
        fused_BTF = linear("attention.query_key_value", 3 * arch.width, "heads", "embed", unrounded=True)(h_BTD)
        q_BNTH, k_BNTH, v_BNTH = jnp.split(split_heads(fused_BTF, arch.heads), 3, axis=-1)
        own = KVCache(rotate(k_BNTH, *turn), v_BNTH.astype(x_BTD.dtype))
        h_BTD = attend(rotate(q_BNTH, *turn) * arch.head_width**-0.5, own, past, mask_BTS)
        attended_BTD = linear("attention.dense", arch.width, "embed", "heads")(h_BTD)

        h_BTD = x_BTD if arch.parallel_residual else attended_BTD + x_BTD
        h_BTD = Norm(arch.norm_epsilon, centred=True, name="post_attention_layernorm")(h_BTD)
        h_BTF = nn.gelu(linear("mlp.dense_h_to_4h", arch.mlp_width, "mlp", "embed")(h_BTD), approximate=False)
        return linear("mlp.dense_4h_to_h", arch.width, "embed", "mlp")(h_BTF) + attended_BTD + x_BTD, own


class GPTNeoX(Transformer):
    CLASS = "GPTNeoXForCausalLM"
    PREFIX = "gpt_neox."
    STACK = "layers"
    LAST_NORM = "final_layer_norm"
    TABLES = ("embed_in",)
    HEAD = "embed_out"
    IGNORED = r".*attention\.(bias|masked_bias)|.*rotary_emb\.inv_freq"

    @nn.compact
    def __call__(
        self, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None
    ) -> tuple[jax.Array, KVCache]:
        arch = self.arch
        table_VD = Embedding(arch.vocab_size, arch.width, "vocab", name="embed_in")()
        x_BTD = embed(table_VD, tokens_BT, self.dtype, layout.soft_BTD)
        turn = rotation(arch.rope, arch.rope_width, layout.positions_BT)
        x_BTD, cache = self.stack(Block)(x_BTD, (layout.mask_BTS, *turn), past)
        self.declare_head()
        return Norm(arch.norm_epsilon, centred=True, name=self.LAST_NORM)(x_BTD), cache

    @staticmethod
    def read_config(config: dict) -> Architecture:
        require(config, "hidden_act", "gelu")
        require(config, "attention_bias", True)
        width, heads = config["hidden_size"], config["num_attention_heads"]
        turning = rope_settings(config).get("partial_rotary_factor", config.get("rotary_pct", 0.25))
        rope_width = int(width // heads * turning)
        if rope_width < 2 or rope_width % 2:
            raise ValueError(f"RoPE must turn an even number of each head's features, not {rope_width}")
        return Architecture(
            vocab_size=config["vocab_size"],
            max_positions=config.get("max_position_embeddings", 2048),
            layers=config["num_hidden_layers"],
            width=width,
            mlp_width=config["intermediate_size"],
            heads=heads,
            kv_heads=heads,
            head_width=width // heads,
            norm_epsilon=config.get("layer_norm_eps", 1e-5),
            tied_head=config.get("tie_word_embeddings", False),
            rope_width=rope_width,
            parallel_residual=config.get("use_parallel_residual", True),
            rope=read_rope(rope_settings(config), config.get("rotary_emb_base", 10_000)),
        )
