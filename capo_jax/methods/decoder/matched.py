"""Baselines at equal cost: what a model gives for free at another method's dev NLL. See docs/reference/method.md."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import scipy

from capo_jax.console import listed, log
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods import adapter_runs
from capo_jax.methods.backbone import LanguageModel
from capo_jax.methods.decoder.decoding import Decoding
from capo_jax.methods.decoder.train import Train
from capo_jax.methods.decoder.trained import POOLED, Trained
from capo_jax.methods.inputs import Inputs, once_a_cell
from capo_jax.models.adapters import blend
from capo_jax.steps.step import Step
from capo_jax.steps.store import Attempt, Context, Store
from capo_jax.storage import Record
from capo_jax.training.inference import Runner

_TOLERANCE = 1e-3  # Nats a token.
_STEPS = (0.25, 1.0, 4.0, 16.0, 64.0)  # At which the search looks for a model that is worse than its target.
_CROWD = 8  # With more annotators than this, the pooled model stands in for the mean of the others.


class Match(Step):
    """`base`, pushed one way until its dev NLL is that of `target`. A push of 0 leaves it as it is."""

    base: Train
    target: Train

    @property
    def model(self) -> LanguageModel:
        return self.base.model

    def pushed(self, context: Context) -> Callable[[float], Runner]:
        raise NotImplementedError

    def figure(self, push: float) -> tuple[str, float]:
        """The name and the value under which a push is reported."""
        raise NotImplementedError

    def runner(self, context: Context) -> Runner:
        return self.pushed(context)(context.store[self].record["push"])

    def group_size(self, context: Context) -> int:
        return self.model.on(context).adapters_in_a_batch

    def run_alone(self, attempt: Attempt, context: Context) -> Record:
        found = self.match(context)
        return found | {"figures": dict([self.figure(found["push"])])}

    def match(self, context: Context) -> Record:
        target = self.target.title
        if not (dev := self.base.dev.groups(context)):
            return {"push": 0.0, "dev_nll": {}, "unmatched": "there is no dev item to match on"}
        context.once((self.title, "said"), lambda: log.info("Matching %s to the dev NLL of %s", self.title, target))
        aim, pushed = adapter_runs.mean_nll(self.target.runner(context), dev), self.pushed(context)
        nll = functools.cache(lambda push: adapter_runs.mean_nll(pushed(push), dev))
        push = find_push(lambda push: nll(push) - aim)
        (name, first), (_, last) = self.figure(0.0), self.figure(_STEPS[-1])
        reason = f"no {name} from {first:.3g} to {last:.3g} makes its dev NLL that of {target}"
        reason = f"the dev NLL of {target} is lower, so there is no cost to match" if nll(0.0) > aim else reason
        nlls = {"dev_nll": nll(push or 0.0), f"dev_nll_of_{target}": aim}
        return {"push": push or 0.0, "dev_nll": nlls, "unmatched": reason if push is None else ""}


class Sharpen(Match):
    """NLL is convex in the inverse temperature, so above 1 it meets its target once."""

    def figure(self, push: float) -> tuple[str, float]:
        return "temperature", 1 / (1 + push)

    def pushed(self, context: Context) -> Callable[[float], Runner]:
        runner = self.base.runner(context)
        return lambda push: dataclasses.replace(runner, temperature=self.figure(push)[1])


class Blend(Match):
    """A weighted sum of the updates of trained models."""

    def shares(self, push: float) -> dict[Train, float]:
        raise NotImplementedError

    def pushed(self, context: Context) -> Callable[[float], Runner]:
        adapters = [step.weights(context) for step in self.shares(0)]
        return lambda push: self.model.on(context).runner(blend(adapters, list(self.shares(push).values())))


class Extrapolate(Blend):
    """The update U + g (U - the mean of the others' U)."""

    others: tuple[Train, ...]

    def figure(self, push: float) -> tuple[str, float]:
        return "extrapolation", push

    def shares(self, push: float) -> dict[Train, float]:
        return {self.base: 1 + push} | dict.fromkeys(self.others, -push / len(self.others))


def find_push(gap: Callable[[float], float]) -> float | None:
    """Where `gap` rises through zero, from 0 on. It may fall first. None if it starts above zero, or stays below."""
    if gap(0.0) >= 0:
        return 0.0 if gap(0.0) < _TOLERANCE else None
    for low, high in zip((0.0, *_STEPS), _STEPS, strict=False):
        if gap(high) > 0 and math.isfinite(gap(high)):
            # The solver stops at an exact zero. One at the start would hide a dip, and with it the sharper root.
            return scipy.optimize.brentq(lambda x: 0 if x and abs(gap(x)) < _TOLERANCE else gap(x), low, high)
    return None


@dataclasses.dataclass(frozen=True)
class Pushed(Decoding):
    """A method whose model is `base`, moved on dev by a `Match`."""

    base: Trained
    target: Trained

    @property
    def serving(self) -> Trained:
        """The method whose annotators it has."""
        return self.target

    def speaker(self, cell: Inputs, annotator: str) -> Match:
        raise NotImplementedError

    def skipped(self, cell: Inputs) -> dict[str, list[str]]:
        return self.serving.skipped(cell)

    def check(self, cell: Inputs) -> None:
        self.base.check(cell)
        self.target.check(cell)
        if not cell.held_out("dev"):
            raise CapoError(f"{self.name} is fitted on dev items, and {cell.corpus.name} has none. Set data.folds=10.")

    def figures(self, cell: Inputs) -> list[Match]:
        return [self.speaker(cell, name) for name in self.targets(cell)]

    def training(self, cell: Inputs) -> list[Step]:
        return [*self.base.training(cell), *self.target.training(cell), *self.figures(cell)]

    def record(self, cell: Inputs, store: Store) -> Record:
        models, own = self.target.models(cell, store) | self.base.models(cell, store), {}
        for step in self.figures(cell):
            done = store[step].record
            own[step.owner] = models[self.base.name][step.owner] | done["figures"]
            if isinstance(step, Blend):
                shares = step.shares(done["push"]).items()
                own[step.owner]["blend"] = {store[part].files["checkpoint"]: share for part, share in shares}
        return super().record(cell, store) | {"models": models | {self.name: own}}

    def receipt(self, cell: Inputs, store: Store) -> Record:
        found = {step.owner: store[step].record for step in self.figures(cell)}
        matched = {name: own["figures"] | own["dev_nll"] for name, own in found.items()}
        return super().receipt(cell, store) | {"matched": matched}

    def warnings(self, cell: Inputs, store: Store) -> Iterator[str]:
        yield from self.base.warnings(cell, store)
        reasons: dict[str, list[str]] = {}
        for step in self.figures(cell):
            reasons.setdefault(store[step].record["unmatched"], []).append(step.owner)
        for reason in filter(None, reasons):
            yield f"{self.name} is just {self.base.name} for {listed(reasons[reason])}: {reason}."


class _Matched(Pushed):
    @property
    def matches(self) -> str:
        return self.target.name

    def pair(self, cell: Inputs, annotator: str) -> tuple[str, str, Train, Train]:
        """The first fields of any `Match`."""
        return self.name, annotator, self.base.step(cell, annotator), self.target.step(cell, annotator)


class Sharpened(_Matched):
    tempers = False  # It is a point on its base's curve.

    @once_a_cell
    def speaker(self, cell: Inputs, annotator: str) -> Match:
        return Sharpen(*self.pair(cell, annotator))


class Extrapolated(_Matched):
    """The others are everyone, whether targets or not."""

    def check(self, cell: Inputs) -> None:
        super().check(cell)
        if len(cell.corpus.annotators) < 2:
            raise CapoError(f"{self.name} needs two annotators, and {cell.corpus.name} has one.")

    @once_a_cell
    def speaker(self, cell: Inputs, annotator: str) -> Match:
        everyone = cell.corpus.annotators
        if len(everyone) > _CROWD:
            return Extrapolate(*self.pair(cell, annotator), (POOLED.step(cell, EVERYONE),))
        others = tuple(self.base.step(cell, name) for name in everyone if name != annotator)
        return Extrapolate(*self.pair(cell, annotator), others)
