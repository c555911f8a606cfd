"""A task: how an item becomes a prompt, and how a response is written and read."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

_INPUT = re.compile(r"\{([^{}\n]+)\}")
_RESPONSE = re.compile(r"\s*label *: *(?P<label>[^\n]*)(?:\s*explanation *: *(?P<explanation>[^\n]*))?", re.I)
_EXPLAINED = re.compile(r"\s*explanation *: *(?P<explanation>[^\n]*)\s*\n\s*label *: *(?P<label>[^\n]*)", re.I)


class Answer(NamedTuple):
    label: str
    explanation: str


@dataclasses.dataclass(frozen=True)
class Task:
    """
    Attributes:
        instruction: Opens every prompt. A packed row holds it once.
        template: Shows one item, with `{name}` for each of its inputs.
        labels: In their order on the scale, if `ordinal`.
        multilabel: Whether an annotator may give one item several labels.
        needs_explanation: If not, a label alone is a whole response.
        explains_first: The explanation comes before the label.
    """

    instruction: str
    template: str
    labels: tuple[str, ...]
    ordinal: bool = False
    multilabel: bool = False
    needs_explanation: bool = True
    explains_first: bool = False

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{**record, "labels": tuple(record["labels"])})

    @property
    def input_names(self) -> list[str]:
        return list(dict.fromkeys(_INPUT.findall(self.template)))

    def show(self, inputs: Mapping[str, str]) -> str:
        """Braces in the inputs are text. An input that is not given keeps its place holder."""
        return _INPUT.sub(lambda match: inputs.get(match[1], match[0]), self.template)

    def prompt(self, inputs: Mapping[str, str], preamble: str = "") -> str:
        """`preamble` is what an untrained model is told about the annotator."""
        return "\n\n".join(filter(None, [self.instruction, preamble, self.show(inputs)])) + "\n"

    def label_line(self, label: str) -> str:
        """Ends in a line break, so that the label 1 is not the start of the label 10."""
        return f"Label: {label}\n"

    def explanation_line(self, explanation: str) -> str:
        return f"Explanation: {' '.join(explanation.split())}" + "\n" * self.explains_first

    def response(self, label: str, explanation: str) -> str:
        if self.explains_first:
            return self.explanation_line(explanation) + self.label_line(label)
        return self.label_line(label) + (self.explanation_line(explanation) if explanation else "")

    def parse(self, text: str) -> Answer | None:
        """The answer at the start of `text`, or None without a known label and a needed explanation."""
        match = (_EXPLAINED if self.explains_first else _RESPONSE).match(text)
        if not match:
            return None
        written, explanation = match["label"].strip().casefold(), (match["explanation"] or "").strip()
        label = next((label for label in self.labels if label.casefold() == written), None)
        return Answer(label, explanation) if label is not None and (explanation or not self.needs_explanation) else None

    def is_whole(self, text: str) -> bool:
        """Whether an explanation's line has ended, so that no more text can change what `parse` gives."""
        match = _RESPONSE.match(text)
        return bool(match and match["explanation"] is not None and match.end() < len(text))

    def distance(self, first: str, second: str) -> int:
        """Steps between two labels of an ordinal scale."""
        return abs(self.labels.index(first) - self.labels.index(second))
