import math

import jax
import numpy as np
import pytest

from capo_jax.data import packing
from capo_jax.data.packing import ResponseGroup
from capo_jax.training.losses import LOSSES
from capo_jax.training.objectives import Objective
from tests import support

# A target of 2 tokens with contrasts of 4 and 1, whose rewards are 1, -2 and 3; and a target with none.
BUNDLES = [
    ResponseGroup((1,), ((2, 2), (3, 3, 3, 3), (4,)), ((1, 2),), (-5.0, -6.0, -9.0)),
    ResponseGroup((5,), ((6, 6, 6),), ((),), (-1.0,)),
]
LOGPROBS = np.array([[-4.0, -8.0, -6.0, -9.0, *[0.0] * 12]])
NLL = 2 * (4 + 9) / (2 + 3)  # Two targets, each with the mean over the tokens of both.


def log_sigmoid(x):
    return -math.log1p(math.exp(-x))


@pytest.mark.parametrize(
    ("loss", "preference"),
    [
        ("pairwise", -(log_sigmoid(0.5 * 3) + log_sigmoid(0.5 * -2)) / 2),
        ("softmax", -math.log(math.exp(0.5) / (math.exp(0.5) + math.exp(-1) + math.exp(1.5)))),
        ("ipo", ((1 / 2 + 2 / 4 - 1) ** 2 + (1 / 2 - 3 - 1) ** 2) / 2),
        (None, 0.0),
    ],
)
def test_worked_losses(loss, preference):
    rows = support.as_device(packing.stack([packing.lay_out(BUNDLES, 16, max_contrasts=3)]))
    objective = Objective(LOSSES.get(loss), beta=0.5, nll_weight=0.25)
    assert objective(support.as_device(LOGPROBS), rows)["loss"][0] == pytest.approx(preference + 0.25 * NLL)
    gradient = jax.grad(lambda logprobs: objective(logprobs, rows)["loss"][0])(LOGPROBS)[0]
    assert gradient[3] == pytest.approx(-0.25 * 2 / 5)
    assert not gradient[4:].any()


def test_a_loss_with_no_weight_cannot_touch_sft_even_if_it_is_not_finite():
    rows = support.as_device(packing.stack([packing.lay_out(BUNDLES, 16, max_contrasts=3)]))

    def value_and_gradient(objective):
        return jax.value_and_grad(lambda logprobs: objective(logprobs, rows)["loss"][0])(LOGPROBS)

    broken = Objective(lambda target, *_: target.reward[..., 0] * np.nan, preference_weight=0.0)
    assert support.relative_error(value_and_gradient(broken), value_and_gradient(Objective())) == 0
