"""Text to token ids. Prompt and response are tokenized apart, so no token spans the boundary."""

import bisect
import copy
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from capo_jax.data import chat
from capo_jax.data.boundary import Boundary, Ids
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError


class Prompt(NamedTuple):
    ids: Ids
    cut: bool


class Response(NamedTuple):
    ids: Ids  # Two lines and, unless it is cut, one EOS.
    label_length: int  # With the EOS, if that follows the label.
    cut: bool
    first_length: int  # Of the first line.

    @property
    def text_ids(self) -> Ids:
        """Without EOS."""
        return self.ids if self.cut else self.ids[:-1]


@dataclasses.dataclass(frozen=True)
class Codec:
    """Encodes a task's prompts and responses with a transformers tokenizer.

    A special token spelt out in the data, such as "<|endoftext|>", stays plain text.
    """

    tokenizer: Any
    task: Task
    chat_template: bool = False
    max_prompt_tokens: int = 320
    max_response_tokens: int = 96

    def __post_init__(self) -> None:
        if self.chat_template and not self.tokenizer.chat_template:
            raise CapoError("model.chat_template is true, but the model's tokenizer has no chat template.")
        least = self.longest_label + (len(self.explanation("x")) if self.task.explains_first else 0) + 1
        if least > self.max_response_tokens:
            raise CapoError(
                f"data.max_response_tokens is {self.max_response_tokens}, but a label and EOS need {least} tokens."
            )

    @property
    def longest_label(self) -> int:
        return max(len(self.label(label)) for label in self.task.labels)

    @property
    def eos(self) -> int:
        return self.tokenizer.eos_token_id

    def prompt(self, inputs: Mapping[str, str], preamble: str = "") -> Prompt:
        """Too long a prompt loses the end of its longest inputs. A preamble is outside the limit."""
        ids = self._prompt_ids(inputs)
        cut = len(ids) > self.max_prompt_tokens
        if cut:
            inputs = self._shorten(inputs)
        return Prompt(self._prompt_ids(inputs, preamble) if cut or preamble else ids, cut)

    def prompt_text(self, inputs: Mapping[str, str]) -> str:
        """The uncut prompt, inside the chat template if that is in use."""
        text = self.task.prompt(inputs)
        return text.strip().join(self._chat_frame) if self.chat_template else text

    def label(self, label: str) -> Ids:
        return self.plain(self.task.label_line(label))

    def explanation(self, text: str) -> Ids:
        return self.plain(self.task.explanation_line(text))

    def response(self, annotation: Annotation) -> Response:
        """Too long a response keeps its label, and loses its explanation's end and its EOS."""
        label, most = self.label(annotation.label), self.max_response_tokens
        if not self.task.explains_first:
            ids = (*self.plain(self.task.response(annotation.label, annotation.explanation)), self.eos)
            return Response(ids[:most], len(label), len(ids) > most, len(label))
        line = self.explanation(annotation.explanation)
        if len(line) + len(label) < most:
            return Response((*line, *label, self.eos), len(label) + 1, False, len(line))
        end = self.plain("\n")
        line = line if len(line) + len(label) == most else line[: most - len(label) - len(end)] + end
        return Response(line + label, len(label), True, len(line))

    def as_cut(self, item: Item) -> Item:
        """The text that is left of its inputs and explanations within the limits."""

        def cut(annotation: Annotation) -> Annotation:
            response = self.response(annotation)
            lines = response.text_ids[: response.first_length], response.text_ids[response.first_length :]
            kept = self.text(lines[not self.task.explains_first]).partition(": ")[2].rstrip("\n")
            return annotation._replace(explanation=kept) if response.cut else annotation

        inputs = self._shorten(item.inputs) if self.prompt(item.inputs).cut else item.inputs
        return Item(item.id, inputs, tuple(map(cut, item.annotations)))

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def plain(self, text: str, special_tokens: bool = False) -> Ids:
        """With `special_tokens`, the start of a prompt. Without, text that follows other text."""
        return (self._boundary.prompt if special_tokens else self._boundary.response)(text, split_special_tokens=True)

    @functools.cached_property
    def mends(self) -> list[str]:
        """Where the ids differ from what the tokenizer gives unasked."""
        found = {
            "no EOS after the prompt": self._boundary.appends and not self.chat_template,
            "no space before the response": self._boundary.adds_space,
            **(chat.mends(self.tokenizer) if self.chat_template else {}),
        }
        return [mend for mend, applies in found.items() if applies]

    def save_tokenizer(self, folder: os.PathLike) -> None:
        """Changed where needed, so that it gives our ids for a prompt wherever it is loaded."""
        tokenizer = copy.deepcopy(self.tokenizer)
        if self._boundary.appends:
            self._boundary.stop_appending(tokenizer)
        tokenizer.chat_template = chat.fixed_template(tokenizer) if self.chat_template else None
        tokenizer.save_pretrained(folder)

    @functools.cached_property
    def _boundary(self) -> Boundary:
        return Boundary(self.tokenizer)

    @functools.cached_property
    def _chat_frame(self) -> list[str]:
        return chat.frame(self.tokenizer, chat.fixed_template(self.tokenizer))

    def _prompt_ids(self, inputs: Mapping[str, str], preamble: str = "") -> Ids:
        text = self.task.prompt(inputs, preamble)
        if not self.chat_template:
            return self.plain(text, special_tokens=True)
        (before, after), text = self._chat_frame, text.strip()
        plain, boundary = self.plain(text), self._boundary
        if plain == boundary.response(text):  # It spells no special token.
            return boundary.bare(before + text + after)
        return boundary.bare(before) + plain + boundary.response(after)

    def _shorten(self, inputs: Mapping[str, str]) -> dict[str, str]:
        def clipped(characters: int) -> dict[str, str]:
            return {name: text[:characters] for name, text in inputs.items()}

        def tokens(characters: int) -> int:
            return len(self._prompt_ids(clipped(characters)))

        longest = max(map(len, inputs.values()))
        characters = bisect.bisect_right(range(longest), self.max_prompt_tokens, key=tokens) - 1
        if characters < 1:
            raise CapoError(
                f"data.max_prompt_tokens is {self.max_prompt_tokens}, which leaves no room for an item: "
                f"the instruction and template take {tokens(0)}."
            )
        return clipped(characters)
