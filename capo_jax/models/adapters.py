"""The trainable weights of annotators, under a leading adapter axis A.

An adapter is {"lora": ...}, with factors a [A, layers, rank, inputs] and b [A, layers, rank, outputs]
for each targeted linear layer. In full tuning it is {"params": ...}: the whole model, with A = 1. The
untrained model is {}.

One that tells annotators apart also has "embeddings" [A, annotators, CUE_TOKENS, width]. A prompt ends with a cue: the
negative ids that stand for one annotator's.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from capo_jax.errors import unknown
from capo_jax.models import axes
from capo_jax.models.attention import Past
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import TokenLayout, Transformer, declare

CUE_TOKENS = 4

_EMBEDDING_PACE = 4.0  # A step moves only the few annotators who are in its batch.


def cue(index: int = 0) -> tuple[int, ...]:
    """The ids of annotator `index` in an adapter's embeddings."""
    return tuple(-1 - place for place in range(index * CUE_TOKENS, (index + 1) * CUE_TOKENS))


@dataclasses.dataclass(frozen=True)
class Policy:
    """A model and the way that it is tuned. It holds no weights, so `jit` can take it as static.

    Attributes:
        rank: Zero tunes all weights.
        targets: The linear layers that get LoRA, by the last part of their names, as in PEFT. Empty is all.
        annotators: How many have embeddings.
        fused: Whether packed rows go through a library's attention kernel.
    """

    model: Transformer
    rank: int = 0
    alpha: float = 0.0
    targets: tuple[str, ...] = ()
    annotators: int = 0
    fused: bool = False

    def __post_init__(self) -> None:
        for name in self.targets:
            if name not in (known := [_short_name(path) for path in self._linear_layers()]):
                raise unknown("linear layer in lora.targets", name, known)

    def declare(self, count: int = 1) -> Tree:
        """Shapes and logical axes of `count` adapters."""

        def weight(shape: Sequence[int], names: axes.Axes) -> nn.Partitioned:
            return nn.LogicallyPartitioned(jax.ShapeDtypeStruct((count, *shape), jnp.float32), (None, *names))

        table = weight((self.annotators, CUE_TOKENS, self.model.arch.width), (None,) * 3)
        embeddings = {"embeddings": table} if self.annotators else {}
        if not self.rank:
            whole = jax.tree.map(
                lambda w: weight(w.value.shape, w.names), declare(self.model), is_leaf=axes.is_declared
            )
            return {"params": whole, **embeddings}
        factors = {
            (*path, factor): weight(
                (self.model.arch.layers, self.rank, w.value.shape[side]), ("layers", None, w.names[side])
            )
            for path, w in self._linear_layers().items()
            if _short_name(path) in self.targets or not self.targets
            for factor, side in (("a", 2), ("b", 1))
        }
        return {"lora": traverse_util.unflatten_dict(factors), **embeddings}

    def _linear_layers(self) -> dict[tuple[str, ...], nn.Partitioned]:
        """Their weights [layers, outputs, inputs], by the layer's path."""
        weights = traverse_util.flatten_dict(declare(self.model))
        return {path[:-1]: w for path, w in sorted(weights.items()) if w.value.ndim == 3}

    def initial_lora(self, seed: jax.Array) -> Tree:
        """One adapter that changes nothing yet: `a` as PEFT draws it, and `b` zero.

        A layer's draw is the same whichever others are targets.
        """
        shapes = {path: w.value.shape for path, w in traverse_util.flatten_dict(Policy.declare(self)).items()}
        factors = {path: jnp.zeros(shape) for path, shape in shapes.items()}
        drawn, layers = [path for path in shapes if path[-1] == "a"], list(self._linear_layers())

        # One draw for all, since each takes long to compile. A shorter draw is the start of a longer one.
        @jax.vmap
        def draw(index: jax.Array, bound: jax.Array) -> jax.Array:
            key, size = jax.random.fold_in(jax.random.key(seed), index), max(factors[path].size for path in drawn)
            return jax.random.uniform(key, (size,), jnp.float32, -bound, bound)

        indices, bounds = [2 * layers.index(p[1:-1]) for p in drawn], [shapes[p][-1] ** -0.5 for p in drawn]
        for path, numbers in zip(drawn, draw(jnp.array(indices), jnp.array(bounds)), strict=True):
            factors[path] = numbers[: factors[path].size].reshape(shapes[path])
        return traverse_util.unflatten_dict(factors)

    def variables(self, base: Tree, adapters: Tree, adapter_B: jax.Array | None = None) -> Tree:
        """What `apply` takes. Row i uses adapter `adapter_B[i]`, or by default adapter i mod A."""
        cues = {"embeddings": (adapters["embeddings"], adapter_B)} if "embeddings" in adapters else {}
        if "lora" not in adapters:
            return {"params": jax.tree.map(lambda w: w[0], adapters["params"]) if adapters else base, **cues}

        def for_rows(path: tuple, w_ALRD: jax.Array) -> jax.Array:
            in_turn = adapter_B is None or len(w_ALRD) == 1
            w_BLRD = w_ALRD if in_turn else w_ALRD[adapter_B]
            w_LBRD = axes.constrain(w_BLRD.swapaxes(0, 1), None, None if in_turn else "batch", None, None)
            return w_LBRD * (self.alpha / self.rank) if path[-1] == "b" else w_LBRD

        return {"params": base, "lora": traverse_util.path_aware_map(for_rows, adapters["lora"]), **cues}

    def apply(self, variables: Tree, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None) -> Any:
        if "embeddings" in variables and past is None:  # A cue stands only in prompts.
            layout = layout._replace(soft_BTD=_cued(tokens_BT, *variables["embeddings"]))
        return self.model.apply({k: v for k, v in variables.items() if k != "embeddings"}, tokens_BT, layout, past)

    def rates(self, path: tuple[str, ...], ndim: int) -> tuple[float, float]:
        """As in transformers, biases and the gains of norms do not decay."""
        if path[0] == "embeddings":
            return _EMBEDDING_PACE, 0.0
        return 1.0, float(ndim - (path[1] == self.model.STACK) == 2)

    def merged(self, base: Tree, adapter: Tree) -> Tree:
        """Plain weights that compute what one adapter on `base` does."""
        variables = self.variables(base, adapter)
        params = traverse_util.flatten_dict(variables["params"])
        for name, factors in variables.get("lora", {}).get(self.model.STACK, {}).items():
            update = jnp.einsum("lrf,lrd->lfd", factors["b"][:, 0], factors["a"][:, 0], precision="highest")
            params[self.model.STACK, name, "weight"] += update
        return traverse_util.unflatten_dict(params)


def _cued(tokens_BT: jax.Array, table_ANKD: jax.Array, adapter_B: jax.Array | None) -> jax.Array:
    adapter_B = jnp.arange(len(tokens_BT)) % len(table_ANKD) if adapter_B is None else adapter_B
    return table_ANKD[adapter_B[:, None], *jnp.divmod(jnp.maximum(-1 - tokens_BT, 0), CUE_TOKENS)]


def _short_name(path: tuple[str, ...]) -> str:
    return path[-1].rpartition(".")[2]


def stack(adapters: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *weights: jnp.concatenate(weights), *adapters)


def blend(adapters: Sequence[Tree], shares: Sequence[float]) -> Tree:
    """One adapter whose weight update is the weighted sum of theirs. Shares must add up to 1."""

    def mix(path: tuple, *weights: jax.Array) -> jax.Array:
        shared = [share * weight for share, weight in zip(shares, weights, strict=True)]
        if path[0].key != "lora":
            return sum(shared[1:], start=shared[0])
        # Factors stand side by side along the rank. Averaging them would add cross terms.
        return jnp.concatenate(shared if path[-1].key == "b" else weights, axis=2)

    return jax.tree.map_with_path(mix, *adapters)


@jax.jit
def for_annotators(adapter: Tree, shares_N: jax.Array) -> Tree:
    """With one embedding left: the weighted sum of its annotators'."""
    return adapter | {"embeddings": (adapter["embeddings"] * shares_N[:, None, None]).sum(axis=1, keepdims=True)}


def reduced(adapter: Tree, rank: int) -> Tree:
    """The LoRA adapter of `rank` whose updates are nearest to those of `adapter`, such as a blend. NumPy in and out."""

    def of_layer(factors: Tree) -> Tree:
        (inputs, of_a), (outputs, of_b) = (np.linalg.qr(factors[name].mT) for name in "ab")
        left, sizes, right = np.linalg.svd(of_b @ of_a.mT, full_matrices=False)
        # The rows of `a` keep the length that they are drawn with, so training goes on at its usual pace.
        found = {"a": right @ inputs.mT / 3**0.5, "b": (outputs @ left * sizes[..., None, :]).mT * 3**0.5}
        return {name: np.pad(w, [(0, 0), (0, 0), (0, rank), (0, 0)])[:, :, :rank] for name, w in found.items()}

    return adapter | {"lora": jax.tree.map(of_layer, adapter["lora"], is_leaf=lambda node: "a" in node)}
