"""Words, in any script. Where a script has no spaces, each character counts as one."""

import unicodedata
from collections.abc import Collection, Iterable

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


_ENGLISH = frozenset(
    ["the", "and", "it", "that", "this", "not", "are", "with", "but", "because", "have", "they", "you"]
)
_ENGLISH_SHARE = 0.02
_WORDS_TO_TELL = 100


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def without(text: str, unwanted: Collection[str]) -> str:
    """Each of these `words` goes, with one space beside it. A text with none is returned as it is."""
    left = unicodedata.normalize("NFC", text)
    found = _WORD.finditer(left.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    spans = [match.span() for match in found if match[0].lower() in unwanted]
    for start, end in reversed(spans):
        before, after = left[:start], left[end:]
        left = before[:-1] + after if before.endswith(" ") else before + after.removeprefix(" ")
    return left if spans else text


def pattern_of(term: str) -> str:
    """For `regex.V1`. Finds it as whole words, and not as the "don" of "don't"."""
    start, end = (bool(regex.match(rf"{_LETTER}|{_MARK}", sign, regex.V1)) for sign in (term[0], term[-1]))
    inside = r"\s+".join(map(regex.escape, term.split())).replace("'", "['\u2019]")
    return rf"(?<!{_LETTER}|{_MARK})" * start + inside + rf"(?!{_LETTER}|{_MARK}|['\u2019][tT]\b)" * end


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


def is_english(texts: Iterable[str]) -> bool:
    """By the share of its commonest words. A few words in Latin letters pass."""
    found = [word for text in texts for word in words(text)]
    if 2 * sum(word.isascii() for word in found) < len(found):
        return False
    return len(found) < _WORDS_TO_TELL or sum(word in _ENGLISH for word in found) >= _ENGLISH_SHARE * len(found)
