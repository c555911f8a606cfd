"""Going on from a trained model with a few annotations: for a study's newcomers, and for `capo adapt`."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from capo_jax.data.corpus import Annotation, Item
from capo_jax.errors import CapoError
from capo_jax.methods.backbone import LanguageModel
from capo_jax.methods.decoder.speakers import Adapter, Untrained, Voice
from capo_jax.methods.decoder.trained import Trained
from capo_jax.methods.inputs import Inputs
from capo_jax.models.axes import Tree
from capo_jax.steps.store import Context, Store
from capo_jax.storage import Record

_HIGHEST_RATE = 1e-3  # A tiny model's SFT takes more, at which a few annotations undo more than they teach.


class Borrowed(Untrained):
    """The weights of another work directory's model, which `about` names."""

    about: Mapping[str, Any]
    embeddings: int
    read: Callable[[], Tree] = dataclasses.field(compare=False)

    def weights(self, context: Context) -> Tree:
        return self.read()


class Origin(NamedTuple):
    """What `capo adapt` goes on from.

    Attributes:
        rejected: By training item, the answers that the annotator turned down.
        trained: The ids of the annotator's items that the model has learnt from.
    """

    adapter: Borrowed
    rejected: Mapping[str, tuple[Annotation, ...]]
    trained: Collection[str] = ()

    @property
    def language_model(self) -> LanguageModel:
        return self.adapter.model


class _Adapting(Trained):
    patience = 2

    def schedule(self, config: ConfigDict) -> Record:
        rate = config.adapt.learning_rate or min(config.sft.learning_rate / 2, _HIGHEST_RATE)
        return {"learning_rate": rate, "epochs": config.adapt.epochs, "schedule": "constant", "warmup": 0.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Newcomer(_Adapting):
    """Each target's own model, from the one that `known` trained on everyone else."""

    known: Trained

    def source(self, config: ConfigDict) -> Trained:
        return self.known


class Unadapted(Trained):
    """The origin, copied by training for no epochs, so that the new work directory needs no other."""

    def source(self, config: ConfigDict) -> None:
        return None

    def schedule(self, config: ConfigDict) -> Record:
        return {"learning_rate": 0.0, "epochs": 0.0}

    def items(self, cell: Inputs) -> Iterable[Item]:
        """A rejected answer stands beside the annotator's as another's would."""
        rejected = _origin(cell).rejected
        return [item._replace(annotations=item.annotations + rejected.get(item.id, ())) for item in super().items(cell)]

    def initial(self, cell: Inputs, owner: str) -> Adapter:
        return _origin(cell).adapter

    def warnings(self, cell: Inputs, store: Store) -> Iterator[str]:
        yield from ()


class Adapted(_Adapting):
    """CAPO's loss, which is SFT's for an annotation with no rejected answer."""

    def items(self, cell: Inputs) -> Iterable[Item]:
        return UNADAPTED.items(cell)

    def voices_scored(self, cell: Inputs, owner: str) -> tuple[Voice, ...]:
        return self.voices(cell, owner)

    def skipped(self, cell: Inputs) -> dict[str, list[str]]:
        return {}

    def record(self, cell: Inputs, store: Store) -> Record:
        """It keeps the held-out annotations, so that the next round is measured on the same."""
        origin, held_out = _origin(cell), [list(item) for item in cell.held_out("dev")]
        trained = sorted({*origin.trained, *(item.id for item in cell.corpus.splits["train"])})
        own = {"origin": dict(origin.adapter.about), "held_out": held_out, "trained": trained}
        return super().record(cell, store) | own


def _origin(cell: Inputs) -> Origin:
    if not cell.origin:
        raise CapoError("Only `capo adapt` runs adapted and unadapted. In a study, use adapted_pooled.")
    return cell.origin


UNADAPTED = Unadapted("unadapted", title="the model before it was adapted")
ADAPTED = Adapted("adapted", start=UNADAPTED, prefers=True, baselines=("unadapted",))
