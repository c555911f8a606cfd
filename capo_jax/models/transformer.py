"""What every family provides, so that loading, LoRA, scoring and decoding are written once."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from capo_jax.errors import CapoError
from capo_jax.models.architecture import Architecture
from capo_jax.models.attention import FusedMask, Mask, Past, TreeMask
from capo_jax.models.axes import Tree
from capo_jax.models.layers import Embedding

LONG_ROW = 1024  # Beyond this many tokens, no whole mask is made.


class TokenLayout(NamedTuple):
    """Where each token stands and what it may see. Keys are the past's, then the tokens' own."""

    positions_BT: jax.Array
    key_positions_BS: jax.Array  # Or [B, T, S], where they differ between queries.
    mask_BTS: Mask
    soft_BTD: jax.Array | None = None  # The embeddings of tokens whose ids are negative.

    def within(self, window: jax.Array | None) -> Mask:
        """The mask of local attention. It counts positions: other responses lie between a token and its prompt."""
        if window is None:
            return self.mask_BTS
        if isinstance(self.mask_BTS, TreeMask):
            return self.mask_BTS._replace(window=window)
        keys = self.key_positions_BS
        return self.mask_BTS & (self.positions_BT[:, :, None] - keys.reshape(len(keys), -1, keys.shape[-1]) < window)


class Transformer(nn.Module):
    """Submodules are named as in Hugging Face's files, so a weight's path is its tensor's name."""

    arch: Architecture
    dtype: Any = jnp.float32
    remat: bool = False

    CLASS: ClassVar[str]  # What transformers loads an export with.
    PREFIX: ClassVar[str]  # Before every tensor's name but the head's.
    STACK: ClassVar[str]  # The submodule whose weights have a leading layer axis.
    TABLES: ClassVar[tuple[str, ...]]  # The embedding submodules, the tokens' first.
    LAST_NORM: ClassVar[str]  # The submodule just before the head. Scaling its gain scales the logits.
    HEAD: ClassVar[str] = "lm_head"  # The name of an untied head.
    IGNORED: ClassVar[str]  # Matches the tensors in a file that are not weights of ours.
    GAIN_OFFSET: ClassVar[float] = 0.0  # What the last norm adds to its weight.
    PART: ClassVar[str] = ""  # Follows the prefix in transformers, if the text model is a part of a larger one.

    @staticmethod
    def text_config(config: dict) -> dict:
        """The config of the text model alone, which is what a merged export holds."""
        return config

    @staticmethod
    def read_config(config: dict) -> Architecture:
        """Raises KeyError for a missing setting, and ValueError for an unsupported one."""
        raise NotImplementedError

    def __call__(self, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None) -> tuple[jax.Array, Any]:
        """The last hidden states [B, T, D], and each layer's keys and values for these tokens."""
        raise NotImplementedError

    @nn.nowrap
    def stack(self, block: type[nn.Module]) -> Callable:
        """All layers, scanned. Call it with (state, what they share, the past, whatever each has of its own)."""
        # The backward pass keeps the results of matrix products, and works out the cheap rest again.
        # With `remat` it keeps only each layer's input.
        kept = None if self.remat else jax.checkpoint_policies.save_only_these_names("kept")

        def run(x_BTD: jax.Array, shared: Tree, past: Past | None, *own: Tree) -> tuple[jax.Array, Any]:
            past_axes = Past(layer=0, prompts=0, texts=nn.broadcast, steps=nn.broadcast) if past else 0
            scanned = nn.scan(
                nn.remat(block, prevent_cse=False, policy=kept),
                variable_axes={"params": 0, "lora": 0},
                split_rngs={"params": True},
                in_axes=(nn.broadcast, past_axes, *[0] * len(own)),
                length=self.arch.layers,
                metadata_params={nn.PARTITION_NAME: "layers"},
                # It traces the layer twice. A preset's stored adapters belong to the weights that are drawn that way.
                check_constancy_invariants=self.is_initializing(),
            )
            return scanned(self.arch, name=self.STACK)(x_BTD, shared, past, *own)

        return run

    @nn.nowrap
    def declare_head(self) -> None:
        """The caller applies it, to the tokens that it needs."""
        if not self.arch.tied_head:
            Embedding(self.arch.vocab_size, self.arch.width, "vocab", name=self.HEAD)()

    @nn.nowrap
    def head(self, params: Tree) -> jax.Array:
        """In the model's dtype. Before a head is rounded, here or as it is loaded, its mean row is taken off.

        A softmax ignores what all rows share. In Pythia that is most of each row, and would take most of its bits.
        """
        head_VD = params[self.TABLES[0] if self.arch.tied_head else self.HEAD]["weight"]
        return head_VD if head_VD.dtype == self.dtype else (head_VD - head_VD.mean(axis=0)).astype(self.dtype)


def causal_layout(length: int, rows: int = 1) -> TokenLayout:
    positions_BT = jnp.broadcast_to(jnp.arange(length), (rows, length))
    return TokenLayout(positions_BT, positions_BT, positions_BT[:, :, None] >= positions_BT[:, None, :])


def tree_layout(positions_BT: jax.Array, reach_BT: jax.Array, fused: bool = False) -> TokenLayout:
    if fused:
        return TokenLayout(positions_BT, positions_BT, FusedMask(positions_BT, reach_BT))
    mask, length = TreeMask(positions_BT, reach_BT), positions_BT.shape[1]
    return TokenLayout(positions_BT, positions_BT, mask if length > LONG_ROW else mask.for_queries(length))


def initialize(model: Transformer, key: jax.Array) -> Tree:
    """Random weights, each boxed with its logical axes."""
    return model.init(key, jnp.zeros((1, 1), jnp.int32), causal_layout(1))["params"]


@functools.cache
def declare(model: Transformer) -> Tree:
    """The shapes and logical axes of the weights, with nothing allocated."""
    return jax.eval_shape(lambda: initialize(model, jax.random.key(0)))


def count_parameters(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def count_non_embedding(model: Transformer) -> int:
    tables = (*model.TABLES, model.HEAD)
    return count_parameters({name: part for name, part in declare(model).items() if name not in tables})


def check_bounds(arch: Architecture, tokens: np.ndarray, length: int) -> None:
    """JAX clamps an index that is beyond its table, so the host must refuse one."""
    if tokens.max() >= arch.vocab_size:
        raise CapoError(
            f"The tokenizer gave the id {tokens.max()}, but the model's vocabulary has {arch.vocab_size} entries."
        )
    if length > arch.max_positions:
        raise CapoError(f"A prompt and its response take {length} positions, but the model has {arch.max_positions}.")


def bucket(length: int, smallest: int = 32) -> int:
    """The next of 32, 48, 64, 96, 128, ..., so that few shapes are compiled."""
    power = max(smallest, 1 << (length - 1).bit_length())
    return power * 3 // 4 if smallest < length <= power * 3 // 4 else power
