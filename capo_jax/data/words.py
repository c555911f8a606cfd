"""Words, in any script. Where a script has no spaces, each character counts as one."""

import unicodedata
from collections.abc import Iterable

import regex

# Chinese and Japanese, and the line-breaking class of Thai, Lao, Khmer and Burmese.
_UNSPACED = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{lb=SA}]&&\p{L}]"
_LETTER = rf"[[\p{{L}}\p{{N}}_]--{_UNSPACED}]"
_MARK = r"[\p{M}\u200c\u200d]"  # Vowel signs and accents, and the joiners within Persian and Indic words.
_RUN = rf"{_LETTER}(?:{_LETTER}|{_MARK})*"
_WORD = regex.compile(rf"{_UNSPACED}{_MARK}*|{_RUN}(?:'{_RUN})?", regex.V1)
_TOKEN = regex.compile(rf"{_UNSPACED}{_MARK}*|{_RUN}|\S", regex.V1)
_IN_WORD = rf"(?<=\p{{L}}{_MARK}*){_MARK}"
_PUNCTUATION = regex.compile(rf"(?!{_IN_WORD})[^\p{{L}}\p{{N}}_\s]", regex.V1)
_OTHER_PUNCTUATION = r"[\p{P}--[\x00-\u036f\u2000-\u2e7f]]"  # Such as the danda and the ideographic full stop.
_UNSPLIT = regex.compile(rf"{_UNSPACED}{_MARK}*|{_OTHER_PUNCTUATION}", regex.V1)
_NOT_PLAIN = regex.compile(rf"{_UNSPACED}|{_IN_WORD}", regex.V1)

_ENGLISH = frozenset(
    ["the", "and", "it", "that", "this", "not", "are", "with", "but", "because", "have", "they", "you"]
)
_ENGLISH_SHARE = 0.02
_WORDS_TO_TELL = 100


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def pattern_of(terms: Iterable[str]) -> regex.Pattern:
    """Finds any of `terms` as whole words, in any letter case and the longest first."""

    def pattern(term: str) -> str:
        start, end = (bool(regex.match(rf"{_LETTER}|{_MARK}", sign, regex.V1)) for sign in (term[0], term[-1]))
        inside = r"\s+".join(map(regex.escape, term.split())).replace("'", "['\u2019]")
        return rf"(?<!{_LETTER}|{_MARK})" * start + inside + rf"(?!{_LETTER}|{_MARK})" * end

    return regex.compile("|".join(map(pattern, sorted(terms, key=len, reverse=True))), regex.V1 | regex.I)


def tokens(text: str) -> list[str]:
    """Words and each mark of punctuation, also an apostrophe."""
    return _TOKEN.findall(text.lower())


def punctuation(text: str) -> int:
    return len(_PUNCTUATION.findall(text))


def without_punctuation(text: str) -> str:
    return _PUNCTUATION.sub("", text)


def spaced(text: str) -> str:
    """For a tokenizer that splits only at spaces and ASCII punctuation."""
    return _UNSPLIT.sub(r" \g<0> ", unicodedata.normalize("NFC", text))


def are_plain(texts: Iterable[str]) -> bool:
    """Whether all words are runs of letters between spaces, with no marks."""
    return not any(map(_NOT_PLAIN.search, texts))


def is_english(texts: Iterable[str]) -> bool:
    """By the share of its commonest words. A few words in Latin letters pass."""
    found = [word for text in texts for word in words(text)]
    if 2 * sum(word.isascii() for word in found) < len(found):
        return False
    return len(found) < _WORDS_TO_TELL or sum(word in _ENGLISH for word in found) >= _ENGLISH_SHARE * len(found)
