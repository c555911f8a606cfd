"""The one network behind every label model: an MLP on an item's vector and, if asked, an annotator's passport.

Its weights are {"head": ...}, with {"encoder": ...} if that is fine-tuned, under a leading adapter axis A.
An ensemble's members lie along that axis, and train together as LoRA adapters do.

Shapes: B blocks, N items, S slots, F features, H hidden units, O outputs, M traits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree, constrain
from capo_jax.models.embedder import mean_pooled
from capo_jax.models.layers import true_float32
from capo_jax.models.transformer import Transformer
from capo_jax.rivals.blocks import UNSEEN, Block, packed

EMBEDDING_WIDTH = 64
TRAITS_WIDTH = 32


class Head(nn.Module):
    """With no `annotators` it is blind to them, and gives one slot's worth of output."""

    hidden: int
    outputs: int
    annotators: int = 0

    @nn.compact
    def __call__(self, vectors_NF: jax.Array, annotators_NS: jax.Array, traits_NSM: jax.Array) -> tuple[jax.Array, ...]:
        """The hidden vectors [N, S, H], and the logits [N, S, O]."""
        # One layer on the joined vectors, as a sum of two, so that the item's part is not repeated for each slot.
        x_NSH = nn.Dense(self.hidden, name="item")(vectors_NF)[..., None, :]
        if self.annotators:
            table = self.param("embeddings", nn.initializers.normal(1.0), (self.annotators, EMBEDDING_WIDTH))
            embeddings = jnp.where(annotators_NS[..., None] == UNSEEN, table.mean(axis=0), table[annotators_NS])
            passports = jnp.concatenate([embeddings, nn.Dense(TRAITS_WIDTH, name="traits")(traits_NSM)], axis=-1)
            x_NSH += nn.Dense(self.hidden, use_bias=False, name="passport")(passports)
        hidden_NSH = nn.gelu(x_NSH)
        return hidden_NSH, nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="output")(hidden_NSH)


class Reading(NamedTuple):
    vectors_NF: np.ndarray
    logits_NSO: np.ndarray


@dataclasses.dataclass(frozen=True)
class Classifier:
    """
    Attributes:
        encoder: The BERT, if it is fine-tuned. Otherwise blocks hold its stored features.
        encoder_pace: Its learning rate, as a share of the head's.
    """

    head: Head
    features: int
    traits: int = 1
    encoder: Transformer | None = None
    encoder_pace: float = 0.0

    def declare(self, count: int = 1) -> Tree:
        head = declare_replicated(jax.eval_shape(self.initial_head, 0, jnp.zeros(self.head.outputs)), count)
        return {"head": head} | ({"encoder": Policy(self.encoder).declare(count)["params"]} if self.encoder else {})

    def rates(self, path: tuple[str, ...], ndim: int) -> tuple[float, float]:
        if self.encoder and path[0] == "encoder":
            return self.encoder_pace, Policy(self.encoder).rates(path, ndim)[1]
        return 1.0, float(ndim == 2)

    def initial_head(self, seed: jax.Array | int, logits_O: jax.Array) -> Tree:
        """A head that gives `logits_O` to everything."""
        inputs = jnp.zeros((1, self.features)), jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1, self.traits))
        params = self.head.init(jax.random.key(seed), *inputs)["params"]
        return {**params, "output": {**params["output"], "bias": logits_O}}

    def __call__(self, weights: Tree, blocks: Block, adapter_B: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Item vectors [B, N, F] and logits [B, N, S, O]. Block i uses adapter `adapter_B[i]`."""
        vectors_BNF = blocks.inputs
        if self.encoder:  # Whole models train one after another, so there is one adapter.
            params = jax.tree.map(lambda w: w[0], weights["encoder"])
            (count, items), length = blocks.lengths.shape, blocks.inputs.shape[-1]
            tokens, owners = (blocks.inputs[:, part].reshape(-1, length) for part in range(2))
            of_rows = mean_pooled(self.encoder, params, tokens, owners, items).reshape(count, -1, items, self.features)
            vectors_BNF = of_rows.sum(axis=1) * self.features**0.5
        # An adapter has one block a step, so only padding blocks make a gather necessary.
        heads = {"params": jax.tree.map(lambda w: w if len(w) == len(adapter_B) else w[adapter_B], weights["head"])}
        outputs: Any = jax.vmap(self.head.apply)(heads, vectors_BNF, blocks.annotators, blocks.traits)
        return vectors_BNF, outputs[1]

    def cut(self, items: Block, size: int) -> list[Block]:
        """The blocks that it takes."""
        return packed(items.cut(size)) if self.encoder else items.cut(size)

    def read(self, weights: Tree, items: Block, size: int, mesh: Mesh) -> Reading:
        """What one adapter makes of any number of items, `size` at a time."""
        with jax.set_mesh(mesh):
            parts = [_read(self, weights, block) for block in self.cut(items, size)]
        return Reading._make(np.concatenate(own)[: len(items.inputs)] for own in zip(*parts, strict=True))


@functools.partial(jax.jit, static_argnames="classifier")
@true_float32()
def _read(classifier: Classifier, weights: Tree, block: Block) -> list[jax.Array]:
    outputs = classifier(weights, jax.tree.map(lambda x: x[None], block), jnp.zeros(1, jnp.int32))
    return [constrain(x[0], *[None] * (x.ndim - 1)) for x in outputs]


def declare_replicated(shapes: Tree, count: int) -> Tree:
    """`count` copies of small weights, which every device holds whole."""

    def declare(w: jax.ShapeDtypeStruct) -> nn.Partitioned:
        return nn.LogicallyPartitioned(jax.ShapeDtypeStruct((count, *w.shape), jnp.float32), (None,) * (w.ndim + 1))

    return jax.tree.map(declare, shapes)


@dataclasses.dataclass(frozen=True)
class SoftLabelLoss:
    """One of `losses`, on the item's shares."""

    function: Callable[[jax.Array, jax.Array], jax.Array]

    def __call__(self, logits_NSO: jax.Array, block: Block) -> jax.Array:
        return self.function(logits_NSO[..., 0, :], block.shares)


@dataclasses.dataclass(frozen=True)
class LabelObjective:
    """What the training step asks of a loss, from a function that gives each item's."""

    of_items: Callable[[jax.Array, Block], jax.Array]

    def sums(self, policy: Classifier, base: Tree, weights: Tree, rows: Block, adapter_B: jax.Array) -> dict:
        losses_BN = self.of_items(policy(weights, rows, adapter_B)[1], rows)
        return {"loss": jnp.where(rows.is_target, losses_BN, 0.0).sum(axis=1)}

    def counts(self, rows: Block) -> dict:
        return {"tokens": rows.lengths.sum(axis=1)}

    def split(self) -> tuple["LabelObjective", dict[str, float]]:
        return self, {}

    def reports(self, metric: str) -> bool:
        return True
