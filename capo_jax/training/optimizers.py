"""Any Optax optimizer, with a state that Orbax can store and a mesh can shard."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from capo_jax.models import axes
from capo_jax.models.axes import Tree

Rule = Callable[[Any], optax.GradientTransformation]  # Of the learning rate. It is hashable.


@dataclasses.dataclass(frozen=True)
class Adam:
    b1: float = 0.9
    b2: float = 0.999

    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        return optax.adam(learning_rate, self.b1, self.b2)


ADAM = Adam()


class OptimizerState(NamedTuple):
    count: Any  # The adapter's step.
    arrays: dict[str, Any]  # Those of Optax's state, by their place in it.


def initial(rule: Rule, weights: Tree) -> OptimizerState:
    return OptimizerState(jnp.zeros((), jnp.int32), _flat(rule(1.0).init(weights)))


def updates(
    rule: Rule, learning_rate: jax.Array, grads: Tree, state: OptimizerState, weights: Tree
) -> tuple[Tree, OptimizerState]:
    """What to add to one adapter's weights, and its next state."""
    optimizer = rule(learning_rate)
    shapes, structure = jax.tree.flatten(jax.eval_shape(optimizer.init, weights))
    arrays = (state.arrays[str(place)] for place in range(len(shapes)))
    arrays = (jax.random.wrap_key_data(x) if _is_key(own) else x for x, own in zip(arrays, shapes, strict=True))
    found, after = optimizer.update(grads, jax.tree.unflatten(structure, arrays), weights)
    return found, OptimizerState(state.count + 1, _flat(after))


def state_shapes(rule: Rule, weights: Tree, mesh: Mesh) -> OptimizerState:
    """For all adapters. An array that has a weight's name and shape is sharded as that is, and any other is whole."""
    plain = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype), weights)
    like = {(path, w.shape): w.sharding for path, w in jax.tree.leaves_with_path(weights)}
    paths = [path for path, _ in jax.tree.leaves_with_path(jax.eval_shape(jax.vmap(rule(1.0).init), plain))]
    state = jax.eval_shape(jax.vmap(lambda own: initial(rule, own)), plain)

    def placed(array: Any, path: tuple = ()) -> jax.ShapeDtypeStruct:
        found = (like[key] for start in range(len(path)) if (key := (path[start:], array.shape)) in like)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=next(found, axes.replicated(mesh)))

    arrays = {str(place): placed(state.arrays[str(place)], path) for place, path in enumerate(paths)}
    return OptimizerState(placed(state.count), arrays)


def _flat(state: optax.OptState) -> dict[str, Any]:
    return {str(place): jax.random.key_data(x) if _is_key(x) else x for place, x in enumerate(jax.tree.leaves(state))}


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
