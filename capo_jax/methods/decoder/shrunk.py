"""Shrinkage: the pooled model, plus as much of the personal update as dev supports."""

import dataclasses
import functools
from collections.abc import Callable

import scipy

from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods import adapter_runs
from capo_jax.methods.decoder.matched import Blend, Match, Pushed
from capo_jax.methods.decoder.train import Train
from capo_jax.methods.decoder.trained import POOLED, SFT, Trained
from capo_jax.methods.inputs import Inputs, once_a_cell
from capo_jax.steps.store import Context
from capo_jax.storage import Record


class Shrink(Blend):
    """From `base`, the share `push` of the way back to `target`."""

    def figure(self, push: float) -> tuple[str, float]:
        return "personal_share", 1 - push

    def shares(self, push: float) -> dict[Train, float]:
        return {self.base: 1 - push, self.target: push}

    def match(self, context: Context) -> Record:
        if not (dev := self.base.dev.groups(context)):
            return {"push": 0.0, "dev_nll": {}, "unmatched": "there is no dev item to choose on"}
        pushed = self.pushed(context)
        nll = functools.cache(lambda push: adapter_runs.mean_nll(pushed(push), dev))
        push = lowest(nll)
        return {"push": push, "dev_nll": {"dev_nll": nll(push)}, "unmatched": ""}


def lowest(nll: Callable[[float], float]) -> float:
    """Between 0 and 1. The solver never tries the ends."""
    inner = scipy.optimize.minimize_scalar(nll, bounds=(0, 1), options={"xatol": 0.05}).x
    return min((0.0, float(inner), 1.0), key=nll)


@dataclasses.dataclass(frozen=True)
class Shrunk(Pushed):
    @property
    def serving(self) -> Trained:
        return self.base

    @once_a_cell
    def speaker(self, cell: Inputs, annotator: str) -> Match:
        return Shrink(self.name, annotator, self.base.step(cell, annotator), self.target.step(cell, EVERYONE))


SHRUNK = Shrunk("sft_shrunk", SFT, POOLED, title="SFT shrunk toward the pooled model", baselines=("sft", "sft_pooled"))
