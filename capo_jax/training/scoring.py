"""From packed rows to the log-probability of each response. Training and evaluation both use this.

Shapes: B rows, L token slots, S scored tokens, R response slots.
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
    hidden_BLD, _ = policy.apply(variables, rows.tokens, tree_layout(rows.positions, rows.reach, policy.fused))

    logprobs_BS = token_logprobs(
        constrain(_take(hidden_BLD, rows.parents), "batch", None, None),
        constrain(policy.model.head(variables["params"]), "vocab", None),
        _take(rows.tokens, rows.scored),
        (rows.scored > 0).sum(axis=1).max(),
        jnp.ones(len(rows.tokens)) if temperature_B is None else temperature_B,
    )

    # A response is the last `length` tokens on the path from the root to its last token.
    last_BR1, start_BR1 = (rows.last[..., None], (_take(rows.positions, rows.last) - rows.lengths + 1)[..., None])
    on_path_BRS = (rows.scored[:, None] <= last_BR1) & (last_BR1 < _take(rows.reach, rows.scored)[:, None])
    in_response_BRS = on_path_BRS & (_take(rows.positions, rows.scored)[:, None] >= start_BR1)
    return jnp.where(in_response_BRS, logprobs_BS[:, None], 0.0).sum(axis=-1)


@jax.vmap
def _take(row: jax.Array, offsets: jax.Array) -> jax.Array:
    return row[offsets]
