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

_TERM = re.compile(r'\s*"((?:[^"]|"")*)"|([^,;\t\uff0c]+)')
_COMMENT = re.compile(r"(^|\s)#(\s.*)?$")  # A hashtag is a term.
_HEADING = re.compile(
    r"(from|to|original|source|target|swap(ped|s)?|replace(ment)?|counterpart|twin"
    r"|(\w+[ _])?(term|word|group|column)s?)[ _]?([ab12]|with|to)?|[ab01]",
    re.I,
)


@dataclasses.dataclass(frozen=True)
class Swaps:
    """`terms` leads from each term to the one that takes its place."""

    terms: Mapping[str, str]

    @classmethod
    def read(cls, path: str) -> Self:
        """A line holds terms that stand for one another. Each becomes the next, and the last the first."""
        terms: dict[str, str] = {}
        lines: dict[str, int] = {}
        spellings: dict[str, str] = {}
        for number, line in enumerate(storage.read_text(storage.absolute(path)).splitlines(), start=1):
            own = [_spelt(quoted.replace('""', '"') or bare) for quoted, bare in _TERM.findall(_COMMENT.sub("", line))]
            if len(own := list(filter(None, own))) == 1:
                raise CapoError(f"{path}, line {number}: {own[0]!r} has nothing to swap with. Write as in: he, she")
            if not terms and all(map(_HEADING.fullmatch, own)):
                continue
            for term, following in zip(own, own[1:] + own[:1], strict=True):
                spelt = spellings.setdefault(term.lower(), term)
                if terms.setdefault(spelt, following).lower() != following.lower() or term == following:
                    raise CapoError(
                        f"{path}, line {number}: {term!r} is also on line {lines.get(spelt, number)}, so it is "
                        "not clear what it becomes. Give each term once."
                    )
                lines.setdefault(spelt, number)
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
    def _longest_first(self) -> list[str]:
        return sorted(self.terms, key=len, reverse=True)

    @functools.cached_property
    def _pattern(self) -> regex.Pattern:
        """A group for each term. One in capitals is found only in capitals, so that "US" is not "us"."""
        groups = (f"((?{'' if term.isupper() else 'i'}:{pattern_of(term)}))" for term in self._longest_first)
        return regex.compile("|".join(groups), regex.V1)

    def _swap(self, match: regex.Match) -> str:
        """The new term takes the capitals of the old one, unless either is always in capitals."""
        old, term = match[0], self._longest_first[match.lastindex - 1]
        new = self.terms[term]
        if term.isupper() or new.isupper():
            return new
        if old.islower() or (old.isupper() and len(old) > 1):
            return new.lower() if old.islower() else new.upper()
        return new[0].upper() + new[1:] if old[0].isupper() else new


def _spelt(term: str) -> str:
    return " ".join(unicodedata.normalize("NFC", term).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())
