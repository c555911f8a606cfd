"""Baselines at equal cost: what a model gives for free at another method's dev NLL. docs/method.md defines them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import scipy.optimize

from capo_jax import storage
from capo_jax.console import listed, log
from capo_jax.data.corpus import Item, content
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods import adapter_runs
from capo_jax.methods.decoder.prediction import Decoding
from capo_jax.methods.decoder.trained import POOLED, Trained
from capo_jax.methods.setup import Setup
from capo_jax.models.adapters import blend
from capo_jax.storage import Record
from capo_jax.training.inference import Runner
from capo_jax.workdir.stages import Job, Stage

_TOLERANCE = 1e-3  # Nats a token.
_STEPS = (0.25, 1.0, 4.0, 16.0, 64.0)  # At which the search looks for a model that is worse than its target.
_CROWD = 8  # With more annotators than this, the pooled model stands in for the mean of the others.


@dataclasses.dataclass(frozen=True)
class Tempered(Decoding):
    """Another method's model, with its logits divided by `temperature` wherever they are used."""

    method: Decoding
    temperature: float

    def model_inputs(self, setup: Setup, annotator: str) -> Record:
        changed = {} if self.temperature == 1 else {"temperature": self.temperature}
        return self.method.model_inputs(setup, annotator) | changed

    def runner(self, setup: Setup, annotator: str) -> Runner:
        return dataclasses.replace(self.method.runner(setup, annotator), temperature=self.temperature)

    def preambles(self, setup: Setup, annotator: str, items: Sequence[Item]) -> list[str]:
        return self.method.preambles(setup, annotator, items)

    def skipped(self, setup: Setup) -> dict[str, list[str]]:
        return self.method.skipped(setup)


def along_temperatures(method: Decoding, temperatures: Sequence[float]) -> dict[float, Decoding]:
    """At 1, it has the method's own stages."""
    return {each: Tempered(method.name, method, each) for each in sorted({1.0, *temperatures})}


@dataclasses.dataclass(frozen=True)
class _Matched(Decoding):
    """`base`, pushed one way until each annotator's dev NLL is that of `target`. A push of 0 leaves it as it is."""

    base: Trained
    target: Trained
    figure: ClassVar[str]

    @property
    def matches(self) -> str:
        return self.target.name

    def pushed(self, setup: Setup, annotator: str) -> Callable[[float], Runner]:
        raise NotImplementedError

    def value(self, push: float) -> float:
        """The push as it is reported, under the name `figure`."""
        return push

    def sources(self, setup: Setup, annotator: str) -> list[Stage]:
        """The trained models that it is made of, the annotator's own first."""
        return [self.base.stage(setup, annotator)]

    def skipped(self, setup: Setup) -> dict[str, list[str]]:
        return self.target.skipped(setup)

    def check(self, setup: Setup) -> None:
        self.target.check(setup)
        if not setup.held_out("dev", EVERYONE):
            raise CapoError(
                f"{self.name} is matched on dev items, and {setup.corpus.name} has none. Set data.folds=10."
            )

    def stage(self, setup: Setup, annotator: str) -> Stage:
        inputs = {
            "models": [stage.key for stage in self.sources(setup, annotator)],
            "target": self.target.stage(setup, annotator).key,
            "dev": storage.digest(content(setup.held_out("dev", annotator))),
        }
        return Stage(setup.workdir, "match", self.name, inputs, annotator)

    def training(self, setup: Setup) -> Iterator[Job]:
        yield from (*self.base.training(setup), *self.target.training(setup))
        for name in self.targets(setup):
            yield Job.of(self.stage(setup, name), lambda attempt: self.match(setup, attempt.stage.owner))

    def model_inputs(self, setup: Setup, annotator: str) -> Record:
        return {"model": self.stage(setup, annotator).key}

    def runner(self, setup: Setup, annotator: str) -> Runner:
        return self.pushed(setup, annotator)(self._push(setup, annotator))

    def figures(self, setup: Setup) -> dict[str, Record]:
        return {name: {self.figure: self.value(self._push(setup, name))} for name in self.targets(setup)}

    def record(self, setup: Setup) -> Record:
        models = self.target.models(setup) | self.base.models(setup)
        own = {name: models[self.base.name][name] | figures for name, figures in self.figures(setup).items()}
        return super().record(setup) | {"models": models | {self.name: own}}

    def receipt(self, setup: Setup) -> Record:
        found = {name: self.stage(setup, name).record()["dev_nll"] for name in self.targets(setup)}
        return super().receipt(setup) | {
            "matched": {name: own | found[name] for name, own in self.figures(setup).items()}
        }

    def warnings(self, setup: Setup) -> Iterator[str]:
        yield from self.base.warnings(setup)
        reasons: dict[str, list[str]] = {}
        for name in self.targets(setup):
            reasons.setdefault(self.stage(setup, name).record()["unmatched"], []).append(name)
        for reason in filter(None, reasons):
            yield f"{self.name} is just {self.base.name} for {listed(reasons[reason])}: {reason}."

    def _push(self, setup: Setup, annotator: str) -> float:
        return self.stage(setup, annotator).record()["push"]

    def match(self, setup: Setup, annotator: str) -> Record:
        target = self.target.name
        if not (dev := self.base.dev_groups(setup, annotator)):
            return {"push": 0.0, "dev_nll": {}, "unmatched": "there is no dev item to match on"}
        if not setup.is_crowd:
            log.info("Matching %s to the dev NLL of %s for %s", self.name, target, annotator)
        aim, pushed = adapter_runs.mean_nll(self.target.runner(setup, annotator), dev), self.pushed(setup, annotator)
        nll = functools.cache(lambda push: adapter_runs.mean_nll(pushed(push), dev))
        push = find_push(lambda push: nll(push) - aim)
        reason = f"no {self.figure} up to {self.value(_STEPS[-1]):.3g} makes its dev NLL that of {target}"
        reason = f"the dev NLL of {target} is lower, so there is no cost to match" if nll(0.0) > aim else reason
        nlls = {"dev_nll": nll(push or 0.0), f"dev_nll_of_{target}": aim}
        return {"push": push or 0.0, "dev_nll": nlls, "unmatched": reason if push is None else ""}


def find_push(gap: Callable[[float], float]) -> float | None:
    """Where `gap` rises through zero, from 0 on. It may fall first. None if it starts above zero, or stays below."""
    if gap(0.0) >= 0:
        return 0.0 if gap(0.0) < _TOLERANCE else None
    for low, high in zip((0.0, *_STEPS), _STEPS, strict=False):
        if gap(high) > 0 and math.isfinite(gap(high)):
            # The solver stops at an exact zero. One at the start would hide a dip, and with it the sharper root.
            return scipy.optimize.brentq(lambda x: 0 if x and abs(gap(x)) < _TOLERANCE else gap(x), low, high)
    return None


class Sharpened(_Matched):
    """NLL is convex in the inverse temperature, so above 1 it meets its target once."""

    figure = "temperature"
    tempers = False  # It is a point on its base's curve.

    def value(self, push: float) -> float:
        return 1 / (1 + push)

    def pushed(self, setup: Setup, annotator: str) -> Callable[[float], Runner]:
        runner = self.base.runner(setup, annotator)
        return lambda push: dataclasses.replace(runner, temperature=self.value(push))


class Extrapolated(_Matched):
    """The update U + g (U - the mean of the others' U). The others are everyone, whether targets or not."""

    figure = "extrapolation"

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if len(setup.corpus.annotators) < 2:
            raise CapoError(f"{self.name} needs two annotators, and {setup.corpus.name} has one.")

    def sources(self, setup: Setup, annotator: str) -> list[Stage]:
        everyone = setup.corpus.annotators
        others = [self.base.stage(setup, name) for name in everyone[: _CROWD + 1] if name != annotator]
        return [self.base.stage(setup, annotator), *(others if len(everyone) <= _CROWD else [POOLED.stage(setup, "")])]

    def training(self, setup: Setup) -> Iterator[Job]:
        everyone = setup.corpus.annotators
        others = sorted(set(everyone) - set(self.base.targets(setup)))
        yield from self.base.training(setup, others) if len(everyone) <= _CROWD else POOLED.training(setup)
        yield from super().training(setup)

    def pushed(self, setup: Setup, annotator: str) -> Callable[[float], Runner]:
        backbone, stages = setup.backbone, self.sources(setup, annotator)
        adapters = [adapter_runs.read_weights(stage.checkpoint, backbone.policy, backbone.mesh) for stage in stages]
        return lambda push: backbone.runner(blend(adapters, _shares(push, len(adapters))))

    def record(self, setup: Setup) -> Record:
        record = super().record(setup)
        for name, model in record["models"][self.name].items():
            paths = [adapter_runs.files(stage)["checkpoint"] for stage in self.sources(setup, name)]
            model["blend"] = dict(zip(paths, _shares(model[self.figure], len(paths)), strict=True))
        return record


def _shares(push: float, models: int) -> list[float]:
    return [1 + push, *[-push / (models - 1)] * (models - 1)]
