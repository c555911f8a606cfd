"""capo adapt and capo correct."""

from __future__ import annotations

import contextlib
import importlib
import pathlib
import re
import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from capo_jax import storage
from capo_jax.cli.options import CellNumber, Items, Method, NewWorkdir, Overrides, StoredWorkdir
from capo_jax.console import log, plain, print_table

if TYPE_CHECKING:
    from capo_jax.data.tasks import Answer, Task
    from capo_jax.use.correcting import Proposal


_SURROGATE = re.compile(r"[\ud800-\udfff]")


def adapt(
    start: Annotated[str, Argument(metavar="RUN", help="The work directory to go on from. It is left as it is.")],
    annotator: Annotated[str, Option(help="Whose annotations to use.")],
    source: Annotated[str, Option("--input", help="A file, a folder or a data set's name.")],
    workdir: NewWorkdir,
    overrides: Overrides,
    method: Annotated[str, Option(help="The model to go on from, or base (default: own, shared or pooled).")] = "",
    cell: CellNumber = None,
) -> None:
    """Learn a new person, or corrections, from a few annotations."""
    from capo_jax.evaluation.item_scores import EVERYONE
    from capo_jax.evaluation.statistics.intervals import Interval
    from capo_jax.report.comparisons import compare
    from capo_jax.report.table import number
    from capo_jax.report.verdicts import shown_interval
    from capo_jax.settings.config import parse_overrides
    from capo_jax.training import hosts
    from capo_jax.use import adapting
    from capo_jax.use.trained import TrainedCell

    hosts.connect()
    trained = TrainedCell(start, cell)
    found, made = adapting.adapt(trained, annotator, source, workdir, method, parse_overrides(overrides))
    totals, table = found.totals_of([made], "dev"), compare(found, [[made]])
    levels = totals[totals.annotator == EVERYONE].set_index(["method", "metric"]).value
    changes = table[(table.annotator == EVERYONE) & (table.baseline == "unadapted")].set_index("metric")
    rows = [
        [title, *(number(levels[method, metric]) for method in ("unadapted", "adapted")), shown_interval(change)]
        for metric, title in (("nll", "held-out NLL"), ("label_accuracy", "label accuracy"))
        for change in [Interval(*changes.loc[metric, ["difference", "low", "high"]])]
    ]
    if hosts.is_leader():
        print_table([annotator, "before", "after", "change, with its 95% interval"], rows)
        print(f"\nOn {changes.loc['nll', 'items']} held-out item(s). The model is in {made.root}.")
        if changes.loc["nll", "difference"] == 0:
            print("No epoch lowered held-out NLL, so the model is as it was. Try a lower adapt.learning_rate.")


def correct(
    workdir: StoredWorkdir,
    annotator: Annotated[str, Option(help="Whose model answers, and who corrects it.")],
    items: Items,
    out: Annotated[str, Option(help="A .jsonl file for `capo adapt`. An earlier one is continued.")],
    method: Method = "capo",
    cell: CellNumber = None,
) -> None:
    """Accept or rewrite a model's answers, the least certain first."""
    from capo_jax.use.correcting import Review
    from capo_jax.use.trained import TrainedCell

    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` the usual editing keys.
    trained, lines = TrainedCell(workdir, cell), dict(storage.json_lines(items))
    trained.runner(annotator, method)
    path = pathlib.Path(out).expanduser()
    review, saved = Review(trained, annotator, path), 0
    proposals = review.proposals(lines, method)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        for index, proposal in enumerate(proposals, start=1):
            _show(f"\nItem {index} of {len(proposals)}\n{trained.task.show(proposal.inputs)}\n")
            if answer := _review(trained.task, proposal):
                review.save(proposal, answer)
                saved += 1
    print(f"\nSaved {saved} answer(s) in {path}. {len(proposals) - saved} item(s) are left.")
    command = ["capo", "adapt", workdir, "--annotator", annotator, "--input", str(path), "--workdir", "NEW"]
    command += ["--cell", str(cell)] * (cell is not None) + ["--method", method] * (method != "capo")
    if saved:
        log.info("To learn from them: %s", shlex.join(command))


def _review(task: Task, proposal: Proposal) -> Answer | None:
    """None if the person skips it. Raises EOFError if they quit."""
    from capo_jax.data.tasks import Answer

    output = proposal.output
    if output.label:
        _show(f"The model, {proposal.certainty:.0%} sure:\n{task.response(output.label, output.explanation).rstrip()}")
    else:
        _show(f"The model's answer cannot be read:\n{output.text}")
    choices = ["accept"] * bool(output.label) + ["rewrite", "skip", "quit"]
    while True:
        typed = _ask(f"{', '.join(f'[{word[0]}]{word[1:]}' for word in choices)}? ").lower()
        match next((word for word in choices if typed in (word, word[0])), None):
            case "accept":
                return Answer(str(output.label), output.explanation)
            case "rewrite":
                return _rewrite(task, proposal)
            case "skip":
                return None
            case "quit":
                raise EOFError


def _rewrite(task: Task, proposal: Proposal) -> Answer:
    from capo_jax.data.tasks import Answer

    kept, labels = proposal.output.label, list[str]()
    while len(labels) != 1:
        typed = (
            _ask(f"Label ({', '.join(task.labels)}){f' [{kept}]' if kept else ''}: ").casefold()
            or (kept or "").casefold()
        )
        labels = [label for label in task.labels if label.casefold() == typed]
        labels = labels or [label for label in task.labels if typed and label.casefold().startswith(typed)]
    explanation = _ask("Explanation: ") if task.needs_explanation or proposal.output.explanation else ""
    while task.needs_explanation and not explanation:
        explanation = _ask("Explanation, in your own words: ")
    return Answer(labels[0], explanation)


def _ask(question: str) -> str:
    while _SURROGATE.search(typed := input(plain(question))):
        print("That was not valid text. Please type it again.")
    return " ".join(typed.split())


def _show(text: str) -> None:
    print(plain(text))
