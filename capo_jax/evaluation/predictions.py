"""What a method gives for one annotator on one item. All methods are scored from this alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from capo_jax.data.tasks import Task


class Output(NamedTuple):
    """`label` is None, and `explanation` empty, if the text could not be parsed."""

    text: str
    label: str | None
    explanation: str
    stopped: bool = True

    @classmethod
    def parse(cls, task: Task, text: str, stopped: bool = True) -> Self:
        label, explanation = task.parse(text) or (None, "")
        return cls(text, label, explanation, stopped)


class Likelihood(NamedTuple):
    """Of one human response. The totals cover its label line, explanation and, unless it was cut, EOS."""

    logprob: float
    label_logprob: float
    tokens: int
    label_tokens: int
    bytes: int


class Prediction(NamedTuple):
    """
    Attributes:
        greedy: None if no text was decoded.
        label_probabilities: In the order of the task's labels.
        likelihoods: One for each of the item's annotations, whoever wrote it. Empty without a model.
        twin_probabilities: Those of the labels once `fairness.swaps` are swapped. Empty if the item has none.
    """

    item: str
    greedy: Output | None
    samples: list[Output]
    label_probabilities: list[float]
    likelihoods: list[Likelihood]
    twin_probabilities: Sequence[float] = ()

    @property
    def outputs(self) -> list[Output]:
        return [self.greedy, *self.samples] if self.greedy else self.samples

    def label(self, task: Task) -> str | None:
        """That of the greedy text, or without one the likeliest."""
        if self.greedy:
            return self.greedy.label
        shares = self.label_probabilities
        return task.labels[shares.index(max(shares))] if shares else None

    def to_record(self) -> dict[str, Any]:
        return self._asdict() | {
            "greedy": self.greedy._asdict() if self.greedy else None,
            "samples": [sample._asdict() for sample in self.samples],
            "likelihoods": [likelihood._asdict() for likelihood in self.likelihoods],
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(
            record["item"],
            Output(**record["greedy"]) if record["greedy"] else None,
            [Output(**sample) for sample in record["samples"]],
            record["label_probabilities"],
            [Likelihood(**likelihood) for likelihood in record["likelihoods"]],
            record.get("twin_probabilities", ()),
        )
