"""Which training annotations stand behind a behaviour, by an influence function on the adapter's gradients.

Shapes: N training annotations, P numbers in a sketch of a gradient, R response slots.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from capo_jax.data import packing
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.encoding import Codec
from capo_jax.data.packing import Ids, ResponseGroup, Rows
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.layers import true_float32
from capo_jax.models.transformer import bucket
from capo_jax.progress import progress_bar
from capo_jax.training.inference import Runner
from capo_jax.training.scoring import response_logprobs

_SKETCH = 2**17
_DAMPING = 3.0  # Times the mean of the Fisher's eigenvalues. A few epochs stop far short of the optimum.


class Quantity(NamedTuple):
    """A weighted sum of the log-probabilities of `responses`, which are first normalised if they are `rivals`."""

    responses: tuple[Ids, ...]
    weights: Sequence[float]
    are_rivals: bool = False


def likelihood(codec: Codec, item: Item, own: Annotation) -> Quantity:
    """Of a token of the response, which is minus SFT's loss."""
    ids = codec.response(own).ids
    return Quantity((ids,), [1 / len(ids)])


def label(codec: Codec, item: Item, own: Annotation) -> Quantity:
    labels = codec.task.labels
    return Quantity(tuple(map(codec.label, labels)), [each == own.label for each in labels], are_rivals=True)


def margin(codec: Codec, item: Item, own: Annotation) -> Quantity:
    """Empty if no other annotator answered otherwise."""
    others = [item.annotations[index] for index in ContrastPolicy(codec.task).contrasts(item, own)]
    responses = tuple(codec.response(each).ids for each in (own, *others))
    return Quantity(responses, [1, *[-1 / len(others)] * len(others)]) if others else Quantity((), [])


Behaviour = Callable[[Codec, Item, Annotation], Quantity]
BEHAVIOURS: dict[str, Behaviour] = {"likelihood": likelihood, "label": label, "margin": margin}


def changes(train_NP: np.ndarray, behaviour_P: np.ndarray, counterfactual: str) -> np.ndarray:
    """For each annotation, the behaviour's change if it is dropped, or counts twice.

    It is q' (G'G + damping)^-1 g, solved among the annotations. Dropping one also takes its own curvature away, and
    counting it twice adds that, so the two differ most for an annotation that no other resembles.
    """
    kernel_NN = (train_NP @ train_NP.T).astype(float)
    inverse_NN = np.linalg.inv(kernel_NN + _DAMPING * kernel_NN.diagonal().mean() * np.eye(len(kernel_NN)))
    leverage_N, sign = (inverse_NN * kernel_NN).sum(axis=1), {"drop": -1, "upweight": 1}[counterfactual]
    return sign * (inverse_NN @ (train_NP @ behaviour_P)) / (1 + sign * leverage_N)


def gradients(
    runner: Runner, codec: Codec, behaviour: Behaviour, cases: Sequence[tuple[Item, Annotation]], title: str
) -> Iterator[tuple[float, np.ndarray]]:
    """The behaviour's value and the sketch of its gradient, for each case that has one."""
    quantities = [(item, quantity) for item, own in cases if (quantity := behaviour(codec, item, own)).responses]
    groups = [ResponseGroup(codec.prompt(item.inputs).ids + runner.cue, own.responses) for item, own in quantities]
    length = bucket(max((max(group.size, 4 * len(group.responses)) for group in groups), default=0))
    with progress_bar(title, len(groups)) as advance, jax.set_mesh(runner.mesh):
        for group, (_, quantity) in zip(groups, quantities, strict=True):
            rows = packing.stack([packing.lay_out([group], length)])
            weights_R = np.pad(np.array(quantity.weights, np.float32), (0, rows.lengths.size - len(group.responses)))
            value, sketch_P = _gradient(
                runner.policy, runner.base, runner.adapter, rows, weights_R, quantity.are_rivals, runner.temperature
            )
            yield float(value), np.asarray(sketch_P)
            advance()


@functools.partial(jax.jit, static_argnames="policy")
@true_float32()
def _gradient(
    policy: Policy, base: Tree, adapter: Tree, rows: Rows, weights_R: jax.Array, are_rivals: bool, temperature: float
) -> tuple:
    def quantity(adapter: Tree) -> jax.Array:
        (logprobs_R,) = response_logprobs(policy, policy.variables(base, adapter), rows, jnp.full(1, temperature))
        normalizer = jax.nn.logsumexp(logprobs_R, where=rows.lengths[0] > 0)
        return weights_R @ (logprobs_R - are_rivals * normalizer)

    value, gradient = jax.value_and_grad(quantity)(adapter)
    # Folded with random signs, which keeps inner products in expectation.
    flat = ravel_pytree(gradient)[0]
    flat *= jax.random.rademacher(jax.random.key(0), flat.shape, flat.dtype)
    width = min(len(flat), _SKETCH)
    return value, jnp.pad(flat, (0, -len(flat) % width)).reshape(-1, width).sum(axis=0)
