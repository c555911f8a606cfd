"""Gemma 3's text model: Llama with a norm on both sides of each branch, and local layers with a RoPE of their own."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from capo_jax.models.architecture import UNLIMITED, Architecture, read_windows, require
from capo_jax.models.attention import KVCache, Past
from capo_jax.models.families import llama
from capo_jax.models.families.llama import Llama
from capo_jax.models.layers import Embedding, Norm, embed
from capo_jax.models.rope import read_rope, rotation
from capo_jax.models.transformer import TokenLayout


class Block(llama.Block):
    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, shared: tuple, past: Past | None, window: jax.Array | None
    ) -> tuple[jax.Array, KVCache]:
        layout, *turns = shared
        turn = jax.tree.map(lambda wide, local: jnp.where(window == UNLIMITED, wide, local), *turns)
        h_BTD, own = self.attention(self.norm("input_layernorm", x_BTD), turn, past, layout.within(window))
        x_BTD += self.norm("post_attention_layernorm", h_BTD)
        h_BTD = self.mlp(self.norm("pre_feedforward_layernorm", x_BTD), nn.gelu)
        return x_BTD + self.norm("post_feedforward_layernorm", h_BTD), own

    @nn.nowrap
    def norm(self, name: str, x: jax.Array) -> jax.Array:
        return Norm(self.arch.norm_epsilon, offset=Gemma3.GAIN_OFFSET, name=name)(x)


class Gemma3(Llama):
    CLASS = "Gemma3ForCausalLM"
    GAIN_OFFSET = 1.0

    @nn.compact
    def __call__(
        self, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None
    ) -> tuple[jax.Array, KVCache]:
        arch = self.arch
        table_VD = Embedding(arch.vocab_size, arch.width, "vocab", name="embed_tokens")()
        x_BTD = (embed(table_VD, tokens_BT, jnp.float32, layout.soft_BTD) * arch.embedding_scale).astype(self.dtype)
        turns = [rotation(rope, arch.head_width, layout.positions_BT) for rope in (arch.rope, arch.local_rope)]
        windows = jnp.array(arch.windows or [UNLIMITED] * arch.layers)
        x_BTD, cache = self.stack(Block)(x_BTD, (layout, *turns), past, windows)
        self.declare_head()
        return Norm(arch.norm_epsilon, offset=self.GAIN_OFFSET, name=self.LAST_NORM)(x_BTD), cache

    @classmethod
    def read_config(cls, config: dict) -> Architecture:
        """The published files leave out the settings that are at transformers' defaults."""
        config = cls.text_config(config)
        require(config, "hidden_activation", "gelu_pytorch_tanh")
        for key in "attention_bias", "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention":
            if config.get(key):
                require(config, key, None)
        ropes, period = config.get("rope_parameters") or {}, config.get("sliding_window_pattern", 6)
        of_global = (ropes.get("full_attention") or {}) | (config.get("rope_scaling") or {})
        return Architecture(
            vocab_size=config.get("vocab_size", 262_208),
            max_positions=config.get("max_position_embeddings", 131_072),
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=config.get("num_attention_heads", 8),
            kv_heads=config.get("num_key_value_heads", 4),
            head_width=config.get("head_dim", 256),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            tied_head=config.get("tie_word_embeddings", True),
            rope=read_rope(of_global, config.get("rope_theta", 1e6)),
            local_rope=read_rope(ropes.get("sliding_attention") or {}, config.get("rope_local_base_freq", 10_000)),
            windows=read_windows(config, config.get("sliding_window", 4096), lambda layer: (layer + 1) % period > 0),
            qk_norm=True,
            query_scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
            embedding_scale=config["hidden_size"] ** 0.5,
        )


class Gemma3WithVision(Gemma3):
    """From 4B up the files hold a vision tower too, which is not read."""

    PART = "language_model."
    IGNORED = rf"{Llama.IGNORED}|(vision_tower|multi_modal_projector)\..*"

    @staticmethod
    def text_config(config: dict) -> dict:
        outer = ("vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id")
        return (
            config["text_config"] | {key: config[key] for key in outer if key in config} | {"model_type": "gemma3_text"}
        )
