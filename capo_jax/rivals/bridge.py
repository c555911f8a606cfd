"""User Passport's two explainers: decoders that are given a label, and write the annotator's reason for it.

A sequence is the item's prompt, a cue that says who answers, the label's line and the explanation. Only
the explanation carries loss. The post-hoc cue is the annotator's name. The prefix bridge's cue is soft
tokens, whose negative ids say which item and slot of a `Block` they are made from.

Shapes: B rows, T tokens, H hidden units of the classifier, D the decoder's width.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from capo_jax.data import packing
from capo_jax.data.corpus import Annotation
from capo_jax.data.encoding import Codec, Ids
from capo_jax.data.packing import ResponseGroup, Rows
from capo_jax.models.adapters import Policy
from capo_jax.models.attention import Past
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import TokenLayout
from capo_jax.rivals.blocks import Block
from capo_jax.rivals.classifier import Classifier, declare_replicated
from capo_jax.rivals.passport import Passport
from capo_jax.training.objectives import Objective

PREFIX_TOKENS = 16

_EMBEDDING_SCALE = 0.1  # About that of pretrained token embeddings.


def name_cue(codec: Codec, annotator: str) -> Ids:
    return codec.plain(f"Annotator: {annotator}\n")


def prefix_cue(items: Block, row: int, slot: int) -> Ids:
    first = (row * items.annotators.shape[1] + slot) * PREFIX_TOKENS
    return tuple(-1 - index for index in range(first, first + PREFIX_TOKENS))


def cued_responses(codec: Codec, prompt: Ids, cues: Sequence[Ids], annotations: Sequence[Annotation]) -> ResponseGroup:
    """One response for each cue and annotation. They share the item's tokens."""
    pairs = list(zip(cues, map(codec.response, annotations), strict=True))
    given = tuple(len(cue) + response.label_length for cue, response in pairs)
    return ResponseGroup(prompt, tuple(cue + response.ids for cue, response in pairs), given=given)


def training_rows(groups: Iterable[ResponseGroup], row_length: int) -> list[Rows]:
    """Every response is a target."""
    pieces = [piece for whole in groups for piece in packing.split(whole, row_length)]
    pieces = [dataclasses.replace(piece, contrasts=((),) * len(piece.responses)) for piece in pieces]
    return [packing.lay_out([pieces[i] for i in row], row_length) for row in packing.assign(pieces, row_length)]


class Bridge(nn.Module):
    width: int

    @nn.compact
    def __call__(self, hidden_H: jax.Array, index: jax.Array) -> jax.Array:
        """Embedding number `index` of the prefix, for any leading axes."""
        x_H = nn.gelu(nn.Dense(hidden_H.shape[-1], name="hidden")(nn.LayerNorm(name="norm")(hidden_H)))
        prefix_PD = nn.Dense(PREFIX_TOKENS * self.width, name="output")(x_H).reshape(*index.shape, -1, self.width)
        return _EMBEDDING_SCALE * jnp.einsum("...p,...pd->...d", jax.nn.one_hot(index, PREFIX_TOKENS), prefix_PD)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BridgedPolicy(Policy):
    """One adapter, with a "bridge" and the classifier's "head" beside it. The head learns only if `joint`.

    Its base is {"decoder": the frozen weights, "items": a `Block` of item vectors}.
    """

    classifier: Classifier
    joint: bool = False

    def declare(self, count: int = 1) -> Tree:
        bridge = declare_replicated(jax.eval_shape(self.initial_bridge, 0), count)
        return super().declare(count) | self.classifier.declare(count) | {"bridge": bridge}

    def initial_bridge(self, seed: int) -> Tree:
        inputs = jnp.zeros(self.classifier.head.hidden), jnp.int32(0)
        return Bridge(self.model.arch.width).init(jax.random.key(seed), *inputs)["params"]

    def rates(self, path: tuple[str, ...], ndim: int) -> tuple[float, float]:
        return (1.0, 0.0) if path[0] in ("head", "bridge") else super().rates(path, ndim)

    def variables(self, base: Tree, adapters: Tree, adapter_B: jax.Array | None = None) -> Tree:
        head, bridge = ({"params": jax.tree.map(lambda w: w[0], adapters[name])} for name in ("head", "bridge"))
        head = head if self.joint else jax.lax.stop_gradient(head)
        return super().variables(base["decoder"], adapters, adapter_B) | {"cues": (base["items"], head, bridge)}

    def apply(self, variables: Tree, tokens_BT: jax.Array, layout: TokenLayout, past: Past | None = None) -> Any:
        if past is None:  # Soft tokens stand only in prompts.
            hidden_BTH, _, _, index_BT = self.classify(variables, tokens_BT)
            soft_BTD: Any = Bridge(self.model.arch.width).apply(variables["cues"][2], hidden_BTH, index_BT)
            layout = layout._replace(soft_BTD=soft_BTD)
        return super().apply(
            {name: part for name, part in variables.items() if name != "cues"}, tokens_BT, layout, past
        )

    def classify(self, variables: Tree, tokens_BT: jax.Array) -> tuple[jax.Array, ...]:
        """For each soft token: the classifier's hidden vector and logits, the true labels, and its place in the cue."""
        items, head, _ = variables["cues"]
        cell_BT, index_BT = jnp.divmod(jnp.maximum(-1 - tokens_BT, 0), PREFIX_TOKENS)
        row_BT, slot_BT = jnp.divmod(cell_BT, items.annotators.shape[1])
        slot = row_BT[..., None], slot_BT[..., None]
        inputs = items.inputs[row_BT], items.annotators[slot], items.traits[slot]
        outputs: Any = self.classifier.head.apply(head, *inputs)
        return *(x[:, :, 0] for x in outputs), items.given[row_BT, slot_BT], index_BT


@dataclasses.dataclass(frozen=True, kw_only=True)
class JointObjective(Objective):
    """The explanation's NLL, plus the classifier's own loss on each annotator and item in the row."""

    passport: Passport

    def sums(self, policy: Any, base: Tree, weights: Tree, rows: Rows, adapter_B: jax.Array) -> dict[str, jax.Array]:
        sums = super().sums(policy, base, weights, rows, adapter_B)
        _, logits_BTO, given_BTC, index_BT = policy.classify(policy.variables(base, weights, adapter_B), rows.tokens)
        losses_BT = jnp.where((rows.tokens < 0) & (index_BT == 0), self.passport.cell_loss(logits_BTO, given_BTC), 0)
        return sums | {"loss": sums["loss"] + losses_BT.sum(axis=1), "label_loss": losses_BT.sum(axis=1)}
