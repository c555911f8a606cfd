"""Tokenizes a prompt and a response apart, with nothing between them that their joined text would not have."""

import functools
from typing import Any

from tokenizers import processors

Ids = tuple[int, ...]

_REMEMBERED = 2**18  # Strings. A process that serves requests must not grow without end.
_LINE = "a\n"  # Stands in for a prompt.


class Boundary:
    """`options` are the tokenizer's.

    Attributes:
        opening: The special tokens that the tokenizer puts before a text.
        appends: Whether it puts any after one, such as EOS.
        adds_space: Whether it puts a space before a text, as SentencePiece does.
    """

    def __init__(self, tokenizer: Any) -> None:
        # Every step of every annotator asks for the same strings, so each is tokenized once.
        self.bare = functools.lru_cache(_REMEMBERED)(
            lambda text, **options: tuple(tokenizer(text, add_special_tokens=False, verbose=False, **options).input_ids)
        )
        self._line, whole = self.bare(_LINE), tuple(tokenizer(_LINE).input_ids)
        self.opening: Ids = whole[: whole.index(self._line[0])] if self._line else ()
        self.appends = whole != self.opening + self._line
        twice = tokenizer.decode(self._line * 2, clean_up_tokenization_spaces=False)
        self.adds_space: bool = twice.endswith(f"\n {_LINE}")

    def prompt(self, text: str, **options: bool) -> Ids:
        return self.opening + self.bare(text, **options)

    def response(self, text: str, **options: bool) -> Ids:
        if self.adds_space and (ids := self.bare(_LINE + text, **options))[: len(self._line)] == self._line:
            return ids[len(self._line) :]
        return self.bare(text, **options)

    def stop_appending(self, tokenizer: Any) -> None:
        """Makes a copy of the tokenizer give what `prompt` gives."""
        tokenizer.add_eos_token = False
        opening = list(zip(tokenizer.convert_ids_to_tokens(list(self.opening)), self.opening, strict=True))
        single = [*(token for token, _ in opening), "$A"]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=opening)
