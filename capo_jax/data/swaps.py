"""Terms that should not matter to a label, and an item's twin with each of them swapped."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import Self

import regex

from capo_jax import storage
from capo_jax.data.words import pattern_of
from capo_jax.errors import CapoError


@dataclasses.dataclass(frozen=True)
class Swaps:
    """`terms` leads from each term, in lower case, to the one that takes its place."""

    terms: Mapping[str, str]

    @classmethod
    def read(cls, path: str) -> Self:
        """A line holds terms that stand for one another. Each becomes the next, and the last the first."""
        terms: dict[str, str] = {}
        lines: dict[str, int] = {}
        for number, line in enumerate(storage.read_text(storage.absolute(path)).splitlines(), start=1):
            own = [_spelt(term.strip().strip('"')) for term in re.split(r"[,;\t\uff0c]", line.partition("#")[0])]
            if len(own := list(filter(None, own))) == 1:
                raise CapoError(f"{path}, line {number}: {own[0]!r} has nothing to swap with. Write as in: he, she")
            for term, following in zip(own, own[1:] + own[:1], strict=True):
                if terms.setdefault(term.lower(), following).lower() != following.lower() or term == following:
                    raise CapoError(
                        f"{path}, line {number}: {term!r} is also on line {lines.get(term.lower(), number)}, so it is "
                        "not clear what it becomes. Give each term once."
                    )
                lines.setdefault(term.lower(), number)
        if not terms:
            raise CapoError(f"{path} holds no terms. Write a line for each set of them, as in: he, she")
        return cls(terms)

    @functools.cached_property
    def digest(self) -> str:
        return storage.digest(self.terms)

    def twin(self, inputs: Mapping[str, str]) -> dict[str, str] | None:
        """None if they hold no term."""
        swapped = {name: self._pattern.subn(self._swap, unicodedata.normalize("NFC", t)) for name, t in inputs.items()}
        has_term = any(count for _, count in swapped.values())
        return {name: text if count else inputs[name] for name, (text, count) in swapped.items()} if has_term else None

    @functools.cached_property
    def _pattern(self) -> regex.Pattern:
        return pattern_of(self.terms)

    def _swap(self, match: regex.Match) -> str:
        """The new term takes the capitals of the old one."""
        old = match[0]
        new = self.terms.get(_spelt(old).lower(), old)
        if old.islower() or (old.isupper() and len(old) > 1):
            return new.lower() if old.islower() else new.upper()
        return new[0].upper() + new[1:] if old[0].isupper() else new


def _spelt(term: str) -> str:
    return " ".join(unicodedata.normalize("NFC", term).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())
