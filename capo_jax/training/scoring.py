"""From packed rows to the log-probability of each response. Training and evaluation both use this.

Shapes: B rows, L token slots, S scored tokens, R response slots, T tokens of a response.
"""

import jax
import jax.numpy as jnp

from capo_jax.data.packing import Rows
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree, constrain
from capo_jax.models.transformer import tree_layout
from capo_jax.training.head import token_logprobs


def response_logprobs(policy: Policy, variables: Tree, rows: Rows, temperature_B: jax.Array | None = None) -> jax.Array:
    """log p(response | prompt) [B, R] in float32, summed over tokens. Spare slots give zero."""
    return summed(scored_logprobs(policy, variables, rows, temperature_B), rows)


def scored_logprobs(policy: Policy, variables: Tree, rows: Rows, temperature_B: jax.Array | None = None) -> jax.Array:
    """[B, S]: of each token in `rows.scored`."""
    hidden_BLD, _ = policy.apply(variables, rows.tokens, tree_layout(rows.positions, rows.reach))

    return token_logprobs(
        constrain(_take(hidden_BLD, rows.parents), "batch", None, None),
        constrain(policy.model.head(variables["params"]), "vocab", None),
        _take(rows.tokens, rows.scored),
        (rows.scored > 0).sum(axis=1).max(),
        jnp.ones(len(rows.tokens)) if temperature_B is None else temperature_B,
    )


def summed(values_BS: jax.Array, rows: Rows) -> jax.Array:
    """[B, R]: over each response's tokens."""
    return jnp.where(_in_response(rows), values_BS[:, None], 0.0).sum(axis=-1)


def by_token(values_BS: jax.Array, rows: Rows, tokens: int) -> jax.Array:
    """[B, R, T]: those of each response's tokens in order, and then zeros."""
    places_BRT = (_in_response(rows).cumsum(axis=-1)[:, :, None] <= jnp.arange(tokens)[:, None]).sum(axis=-1)
    return jnp.where(token_mask(rows, tokens), _take(values_BS, places_BRT), 0.0)


def token_mask(rows: Rows, tokens: int) -> jax.Array:
    return jnp.arange(tokens) < rows.lengths[..., None]


def _in_response(rows: Rows) -> jax.Array:
    """[B, R, S]: a response is the last `length` tokens on the path from the root to its last token."""
    last_BR1, start_BR1 = (rows.last[..., None], (_take(rows.positions, rows.last) - rows.lengths + 1)[..., None])
    on_path_BRS = (rows.scored[:, None] <= last_BR1) & (last_BR1 < _take(rows.reach, rows.scored)[:, None])
    return on_path_BRS & (_take(rows.positions, rows.scored)[:, None] >= start_BR1)


@jax.vmap
def _take(row: jax.Array, offsets: jax.Array) -> jax.Array:
    return row[offsets]
