"""Tokenizes a prompt and a response apart, with nothing between them that their joined text would not have."""

from collections.abc import Iterable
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
        self._tokenizer = tokenizer
        self._known: dict[tuple[str, bool], Ids] = {}  # Every step of every annotator asks for the same strings.
        self._line, whole = self.bare(_LINE), tuple(tokenizer(_LINE).input_ids)
        self.opening: Ids = whole[: whole.index(self._line[0])] if self._line else ()
        self.appends = whole != self.opening + self._line
        twice = tokenizer.decode(self._line * 2, clean_up_tokenization_spaces=False)
        self.adds_space: bool = twice.endswith(f"\n {_LINE}")

    def bare(self, text: str, split_special_tokens: bool = False) -> Ids:
        if (ids := self._known.get((text, split_special_tokens))) is None:
            [ids] = self._learn([text], split_special_tokens)
        return ids

    def expect(self, prompts: Iterable[str], responses: Iterable[str]) -> None:
        """Tokenizes plain texts in one call, which is several times as fast as one by one."""
        texts = dict.fromkeys([*prompts, *(_LINE * self.adds_space + text for text in responses)])
        if new := [text for text in texts if (text, True) not in self._known]:
            self._learn(new, True)

    def _learn(self, texts: list[str], split_special_tokens: bool) -> list[Ids]:
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        found = list(map(tuple, self._tokenizer(texts, split_special_tokens=split_special_tokens, **options).input_ids))
        self._known.update(zip(((text, split_special_tokens) for text in texts), found, strict=True))
        return found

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
