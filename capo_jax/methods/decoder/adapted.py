"""Going on from a trained model with a few annotations: for a study's newcomers, and for `capo adapt`."""

import dataclasses
from collections.abc import Iterable, Iterator

from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.data.corpus import Item
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.decoder.trained import Trained
from capo_jax.methods.decoder.training_data import Voice
from capo_jax.methods.setup import Origin, Setup
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.storage import Record

_HIGHEST_RATE = 1e-3  # A tiny model's SFT takes more, at which a few annotations undo more than they teach.


class _Adapting(Trained):
    def schedule(self, config: ConfigDict) -> Record:
        rate = config.adapt.learning_rate or min(config.sft.learning_rate / 2, _HIGHEST_RATE)
        return {"learning_rate": rate, "epochs": config.adapt.epochs}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Newcomer(_Adapting):
    """Each target's own model, from the one that `known` trained on everyone else."""

    known: Trained

    def source(self, config: ConfigDict) -> Trained:
        return self.known


class Unadapted(Trained):
    """The origin, copied by a stage of no steps, so that the new work directory needs no other."""

    def source(self, config: ConfigDict) -> None:
        return None

    def schedule(self, config: ConfigDict) -> Record:
        return {"learning_rate": 0.0, "epochs": 0.0}

    def items(self, setup: Setup) -> Iterable[Item]:
        """A rejected answer stands beside the annotator's as another's would."""
        rejected = _origin(setup).rejected
        return [
            item._replace(annotations=item.annotations + rejected.get(item.id, ())) for item in super().items(setup)
        ]

    def policy(self, setup: Setup) -> Policy:
        return dataclasses.replace(setup.backbone.policy, annotators=int(_origin(setup).has_embedding))

    def inputs(self, setup: Setup, owner: str) -> Record:
        origin = _origin(setup)
        return super().inputs(setup, owner) | {"origin": origin.about, "rejected": storage.digest(origin.rejected)}

    def initial(self, setup: Setup, owner: str) -> Tree:
        return _origin(setup).weights()

    def warnings(self, setup: Setup) -> Iterator[str]:
        yield from ()


class Adapted(_Adapting):
    """CAPO's loss, which is SFT's for an annotation with no rejected answer."""

    def items(self, setup: Setup) -> Iterable[Item]:
        return UNADAPTED.items(setup)

    def voices_scored(self, setup: Setup, owner: str) -> list[Voice]:
        return self.voices(setup, owner)

    def skipped(self, setup: Setup) -> dict[str, list[str]]:
        return {}

    def record(self, setup: Setup) -> Record:
        """It keeps the held-out annotations, so that the next round is measured on the same."""
        held_out = [list(item) for item in setup.held_out("dev", EVERYONE)]
        trained = sorted({*_origin(setup).trained, *(item.id for item in setup.corpus.splits["train"])})
        return super().record(setup) | {"origin": dict(_origin(setup).about), "held_out": held_out, "trained": trained}


def _origin(setup: Setup) -> Origin:
    if not setup.origin:
        raise CapoError("Only `capo adapt` runs adapted and unadapted. In a study, use adapted_pooled.")
    return setup.origin


UNADAPTED = Unadapted("unadapted", title="the model before it was adapted")
ADAPTED = Adapted("adapted", start=UNADAPTED, prefers=True, baselines=("unadapted",))
