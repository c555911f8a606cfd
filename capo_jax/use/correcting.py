"""`capo correct`: a model's answers for a person to review, and the file that their verdicts go to."""

import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from capo_jax import storage
from capo_jax.data.corpus import text_key
from capo_jax.data.tasks import Answer
from capo_jax.errors import CapoError, RunError
from capo_jax.evaluation.predictions import Output
from capo_jax.storage import Record
from capo_jax.use import requests
from capo_jax.use.trained import TrainedCell


class Proposal(NamedTuple):
    """`certainty` is the probability of its label, or 0 if its text has none."""

    item: str
    inputs: Mapping[str, str]
    output: Output
    certainty: float


class Review:
    """One annotator's. What `out` already holds is not asked again."""

    def __init__(self, trained: TrainedCell, annotator: str, out: pathlib.Path) -> None:
        self._trained, self._annotator, self._out = trained, annotator, out
        if out.suffix.lower() != ".jsonl":
            raise CapoError(f"{out}: corrections are JSON lines, so --out must end in .jsonl.")
        self._done = set()
        for place, line in storage.json_lines(out, "utf-8") if out.exists() else ():
            if "model_written" not in line:
                raise CapoError(f"{place}: `capo correct` did not write this. Choose another --out.")
            if line.get("annotator") == annotator:
                self._done.add(text_key(requests.inputs_of(line, place, trained.task.input_names).values()))
        self._append("")  # Fails now, and not after the first answer.

    def proposals(self, lines: Mapping[str, Mapping[str, Any]], method: str) -> list[Proposal]:
        """The least certain first. `lines` are by place."""
        trained, labels, new = self._trained, self._trained.task.labels, {}
        for place, line in lines.items():
            inputs = requests.inputs_of(line, place, trained.task.input_names)
            if (key := text_key(inputs.values())) not in self._done:
                new[key] = inputs
        items, runner = list(new.values()), trained.runner(self._annotator, method)
        outputs, probabilities = (
            trained.generate(items, self._annotator, method),
            trained.label_probabilities(items, runner),
        )
        found = [
            Proposal(storage.digest(key), inputs, output, own_C[labels.index(output.label)] if output.label else 0.0)
            for (key, inputs), output, own_C in zip(new.items(), outputs, probabilities, strict=True)
        ]
        return sorted(found, key=lambda proposal: proposal.certainty)

    def save(self, proposal: Proposal, answer: Answer) -> None:
        """An answer that is the model's own, even if typed out, is marked as model-written."""
        proposed = {"label": proposal.output.label, "explanation": proposal.output.explanation}
        is_models = answer._asdict() == proposed
        record: Record = {} if "item" in proposal.inputs else {"item": proposal.item}  # It would hide that input.
        record |= {"annotator": self._annotator, "inputs": proposal.inputs, **answer._asdict()}
        record |= {"model_written": is_models} | ({"rejected": proposed} if proposed["label"] and not is_models else {})
        self._append(json.dumps(record, ensure_ascii=False) + "\n")

    def _append(self, line: str) -> None:
        try:
            self._out.parent.mkdir(parents=True, exist_ok=True)
            with self._out.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                is_open_ended = line and file.read(1) not in (b"", b"\n")  # As an editor may leave it.
                file.write((b"\n" if is_open_ended else b"") + line.encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(f"Cannot write {self._out}: {error.strerror or error}.") from error
