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
        label_probabilities: In the order of the task's labels.
        likelihoods: One for each of the item's annotations, whoever wrote it. Empty without a model.
        twin_probabilities: Those of the labels once `fairness.swaps` are swapped. Empty if the item has none.
    """

    item: str
    greedy: Output
    samples: list[Output]
    label_probabilities: list[float]
    likelihoods: list[Likelihood]
    twin_probabilities: Sequence[float] = ()

    def to_record(self) -> dict[str, Any]:
        return self._asdict() | {
            "greedy": self.greedy._asdict(),
            "samples": [sample._asdict() for sample in self.samples],
            "likelihoods": [likelihood._asdict() for likelihood in self.likelihoods],
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(
            record["item"],
            Output(**record["greedy"]),
            [Output(**sample) for sample in record["samples"]],
            record["label_probabilities"],
            [Likelihood(**likelihood) for likelihood in record["likelihoods"]],
            record.get("twin_probabilities", ()),
        )
