"""GPT-Neo: learnt positions, LayerNorm, and layers of global and of local attention."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from capo_jax.models.architecture import UNLIMITED, Architecture, require
from capo_jax.models.attention import KVCache, Past, attend, split_heads
from capo_jax.models.layers import Embedding, Linear, Norm, embed
from capo_jax.models.transformer import TokenLayout, Transformer


class Block(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, layout: TokenLayout, past: Past | None, window: jax.Array
    ) -> tuple[jax.Array, KVCache]:
        arch, mask_BTS = self.arch, layout.within(window)

        def project(name: str) -> jax.Array:
            linear = Linear(arch.width, ("heads", "embed"), unrounded=name != "v", name=f"attn.attention.{name}_proj")
            return split_heads(linear(h_BTD), arch.heads)

        h_BTD = Norm(arch.norm_epsilon, centred=True, name="ln_1")(x_BTD)
        q_BNTH, k_BNTH, v_BNTH = map(project, "qkv")
        own = KVCache(k_BNTH, v_BNTH)
        h_BTD = attend(q_BNTH, own, past, mask_BTS)  # GPT-Neo was trained with no 1/sqrt(H).
        x_BTD += Linear(arch.width, ("embed", "heads"), use_bias=True, name="attn.attention.out_proj")(h_BTD)

        h_BTD = Norm(arch.norm_epsilon, centred=True, name="ln_2")(x_BTD)
        h_BTF = nn.gelu(Linear(arch.mlp_width, ("mlp", "embed"), use_bias=True, name="mlp.c_fc")(h_BTD))
        return x_BTD + Linear(arch.width, ("embed", "mlp"), use_bias=True, name="mlp.c_proj")(h_BTF), own


class GPTNeo(Transformer):
    CLASS = "GPTNeoForCausalLM"
    PREFIX = "transformer."
    STACK = "h"
    LAST_NORM = "ln_f"
    TABLES = ("wte", "wpe")
    IGNORED = r".*attn\.attention\.(masked_)?bias"

    @nn.compact
    def __call__(
        self, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None
    ) -> tuple[jax.Array, KVCache]:
        arch = self.arch
        x_BTD = embed(
            Embedding(arch.vocab_size, arch.width, "vocab", name="wte")(), tokens_BT, self.dtype, layout.soft_BTD
        )
        x_BTD += embed(Embedding(arch.max_positions, arch.width, name="wpe")(), layout.positions_BT, self.dtype)
        x_BTD, cache = self.stack(Block)(x_BTD, layout, past, jnp.array(arch.windows))
        self.declare_head()
        return Norm(arch.norm_epsilon, centred=True, name=self.LAST_NORM)(x_BTD), cache

    @staticmethod
    def read_config(config: dict) -> Architecture:
        require(config, "activation_function", "gelu_new")
        width, heads = config["hidden_size"], config["num_heads"]
        kinds = [kind for pattern, repeats in config["attention_types"] for kind in pattern * repeats]
        if len(kinds) != config["num_layers"] or not set(kinds) <= {"global", "local"}:
            raise ValueError("attention_types must give 'global' or 'local' for each layer")
        return Architecture(
            vocab_size=config["vocab_size"],
            max_positions=config["max_position_embeddings"],
            layers=config["num_layers"],
            width=width,
            mlp_width=config.get("intermediate_size") or 4 * width,
            heads=heads,
            kv_heads=heads,
            head_width=width // heads,
            norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
            tied_head=config.get("tie_word_embeddings", True),
            windows=tuple(config.get("window_size", 256) if kind == "local" else UNLIMITED for kind in kinds),
        )
