"""capo adapt and capo correct."""

import argparse
import contextlib
import importlib
import pathlib
import re
import shlex

from capo_jax import storage
from capo_jax.cli.configs import overrides_of
from capo_jax.console import log, plain, print_table
from capo_jax.data.tasks import Answer, Task
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.report.comparisons import compare
from capo_jax.report.table import number, with_interval
from capo_jax.training import hosts
from capo_jax.use import adapting
from capo_jax.use.correcting import Proposal, Review
from capo_jax.use.trained import TrainedCell

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def adapt(args: argparse.Namespace) -> None:
    hosts.connect()
    trained = TrainedCell(args.start, args.cell)
    found, cell = adapting.adapt(trained, args.annotator, args.input, args.workdir, args.method, overrides_of(args))
    totals, table = found.totals_of([cell], "dev"), compare(found, [[cell]])
    levels = totals[totals.annotator == EVERYONE].set_index(["method", "metric"]).value
    changes = table[(table.annotator == EVERYONE) & (table.baseline == "unadapted")].set_index("metric")
    rows = [
        [title, *(number(levels[method, metric]) for method in ("unadapted", "adapted")), with_interval(*change)]
        for metric, title in (("nll", "held-out NLL"), ("label_accuracy", "label accuracy"))
        for change in [changes.loc[metric, ["difference", "low", "high"]]]
    ]
    if hosts.is_leader():
        print_table([args.annotator, "before", "after", "change, with its 95% interval"], rows)
        print(f"\nOn {changes.loc['nll', 'items']} held-out item(s). The model is in {cell.root}.")
        if changes.loc["nll", "difference"] > 0:
            print("Warning: held-out NLL rose. Lower adapt.epochs or adapt.learning_rate, or keep the earlier model.")


def correct(args: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` the usual editing keys.
    trained, lines = TrainedCell(args.workdir, args.cell), dict(storage.json_lines(args.input))
    trained.runner(args.annotator, args.method)
    out = pathlib.Path(args.out).expanduser()
    review, saved = Review(trained, args.annotator, out), 0
    proposals = review.proposals(lines, args.method)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        for index, proposal in enumerate(proposals, start=1):
            _show(f"\nItem {index} of {len(proposals)}\n{trained.task.show(proposal.inputs)}\n")
            if answer := _review(trained.task, proposal):
                review.save(proposal, answer)
                saved += 1
    print(f"\nSaved {saved} answer(s) in {out}. {len(proposals) - saved} item(s) are left.")
    command = ["capo", "adapt", args.workdir, "--annotator", args.annotator, "--input", str(out), "--workdir", "NEW"]
    command += ["--cell", str(args.cell)] * (args.cell is not None) + ["--method", args.method] * (
        args.method != "capo"
    )
    if saved:
        log.info("To learn from them: %s", shlex.join(command))


def _review(task: Task, proposal: Proposal) -> Answer | None:
    """None if the person skips it. Raises EOFError if they quit."""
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
