"""The table of methods. docs/reference/method.md and docs/reference/rivals.md describe them."""

import dataclasses
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from capo_jax.errors import CapoError, unknown
from capo_jax.evaluation import baselines
from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.methods.decoder.adapted import ADAPTED, UNADAPTED, Newcomer
from capo_jax.methods.decoder.matched import Extrapolated, Sharpened
from capo_jax.methods.decoder.prompted import Prompted, few_shot
from capo_jax.methods.decoder.shared import SHARED, SHARED_CAPO
from capo_jax.methods.decoder.shrunk import SHRUNK
from capo_jax.methods.decoder.trained import CAPO, CONTROL, NCE, POOLED, SFT, Trained
from capo_jax.methods.method import Method
from capo_jax.methods.rules import Rule
from capo_jax.settings import registry

# Modules with more `METHODS`. They are imported only for a name that is not here, so the core runs without them.
_PLUGINS = ("capo_jax.rivals.table",)
_SANITY = "capo_shuffled is a sanity check. Beating it is no evidence of a gain."

_CORE: list[Method] = [
    Rule("majority", baselines.majority, explains=False),
    Rule("retrieval", baselines.retrieval),
    Prompted("zero_shot", lambda history, items, _: baselines.zero_shot(history, items)),
    Prompted("few_shot", few_shot, shows_examples=True),
    Prompted("profile", lambda history, items, _: baselines.profile(history, items)),
    POOLED,
    SFT,
    CONTROL,
    CAPO,
    NCE,
    SHRUNK,
    Sharpened("sft_matched", CONTROL, CAPO, title="the control at the temperature that gives it CAPO's dev NLL"),
    Extrapolated("sft_extrapolated", SFT, CAPO, title="SFT pushed away from the others until it has CAPO's dev NLL"),
    Trained("capo_shuffled", start=SFT, prefers=True, control=CONTROL, shuffled=True, caveat=_SANITY),
    SHARED,
    SHARED_CAPO,
    Newcomer("adapted_pooled", known=POOLED, baselines=("sft_pooled", "sft")),
    Newcomer("adapted_shared", known=SHARED, baselines=("sft_shared", "sft", "adapted_pooled")),
    UNADAPTED,
    ADAPTED,
]


class _Methods(Mapping[str, Method]):
    """Ours, then those that users have added, then those that only a stored run names. The last cannot run."""

    def __init__(self) -> None:
        self.known = {method.name: method for method in _CORE}

    def __getitem__(self, name: str) -> Method:
        return self.known.get(name) or self._users().get(name) or self.shipped()[name]

    def __contains__(self, name: object) -> bool:
        return name in self.known or name in registry.names("method") or name in self.shipped()

    def __iter__(self) -> Iterator[str]:
        return iter(self.shipped() | self._users())

    def __len__(self) -> int:
        return len(list(iter(self)))

    def shipped(self) -> dict[str, Method]:
        return self.known | {each.name: each for name in _PLUGINS for each in importlib.import_module(name).METHODS}

    def _users(self) -> dict[str, Method]:
        stored = {name: _stand_in(name, **about) for name, about in registry.RECALLED.items()}
        return stored | {
            name: own.function for name in registry.names("method") if (own := registry.find("method", name))
        }


def _stand_in(name: str, answers: bool, matches: str, **about: Any) -> Method:
    fields: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in about.items()}
    return type("Stored", (Method,), {"answers": answers, "matches": matches})(name, **fields)


METHODS = _Methods()


def add_method(method: Method) -> None:
    """Lets `methods` name it. Its controls must have been added before it."""
    if not isinstance(method, Method):
        raise CapoError(f"add_method takes an instance of a method's class, such as Trained(name), not {method!r}.")
    registry.check_name("method", method.name, (*METHODS.shipped(), HUMAN))
    for name in (name for name in (*method.controls, *method.baselines, *method.claims) if name not in METHODS):
        raise unknown(f"method to compare {method.name} with", name, METHODS)
    about = ["answers", "matches", *(field.name for field in dataclasses.fields(Method) if field.name != "name")]
    registry.add("method", method.name, method, {name: getattr(method, name) for name in about})


def claims(names: Sequence[str]) -> list[tuple[str, str]]:
    """(method, control), among the methods that ran, the fairest control first."""
    return [(name, control) for name in names for control in METHODS[name].controls if control in names]


def headline_pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """Each method with the first of its controls, or else of its baselines, that ran."""
    others = {name: [o for o in (*METHODS[name].controls, *METHODS[name].baselines) if o in names] for name in names}
    return [(name, own[0]) for name, own in others.items() if own]


def compared(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """(method, baseline), among the methods that ran."""
    for method in sorted((METHODS[name] for name in names), key=lambda method: not method.controls):
        others = [name for name in names if method.controls or name in method.baselines]
        others.sort(key=lambda name: (*method.controls, name).index(name))
        yield from ((method.name, other) for other in (*others, HUMAN) if other != method.name)
