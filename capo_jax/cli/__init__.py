"""The `capo` command. Each command is a function, whose signature gives its arguments and whose docstring its help.

A command imports the rest of the package when it runs. So `--help` is quick, and `process.prepare` comes before JAX.
"""

import contextlib
import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import typer

from capo_jax import __version__, progress, storage
from capo_jax.cli import (
    audit,
    bench,
    data,
    doctor,
    evaluation,
    feedback,
    inspection,
    launch,
    models,
    plan,
    process,
    runs,
    status,
)
from capo_jax.cli.options import OVERRIDE
from capo_jax.console import show_logs
from capo_jax.errors import CapoError, RunError

Call = functools.partial[None]  # A command with its arguments.

_WAITING = status.status, feedback.correct, launch.slurm, launch.tpu, launch.wandb  # On a person, or on other jobs.
_WITH_COMMAS = "--cell", "--predict", "--parts"  # Of several, the parser would keep only the last.


def _group(about: str, *commands: Callable[..., None]) -> typer.Typer:
    """Parsing gives a `Call` and does not make it, so that errors and signals are ours to handle."""

    def bound(command: Callable[..., None]) -> Callable[..., Call]:
        return functools.wraps(command)(lambda **arguments: functools.partial(command, **arguments))

    settings = {"help_option_names": ["-h", "--help"]}
    group = typer.Typer(help=about, add_completion=False, rich_markup_mode=None, context_settings=settings)
    for command in commands:
        group.command(command.__name__.removeprefix("judge_"))(bound(command))
    return group


app = _group(
    "Train language models to answer as one annotator.",
    *(runs.run, runs.sweep, status.status, runs.merge, status.clean, runs.report),
    *(doctor.doctor, plan.plan, bench.bench, launch.fetch),
    *(models.score, models.generate, models.export, inspection.inspect, feedback.adapt, feedback.correct),
    *(evaluation.analyze, audit.audit),
)
app.add_typer(_group("Run a sweep on a cluster.", launch.slurm, launch.tpu, launch.wandb), name="launch")
app.add_typer(_group("Look at a data set.", data.check, data.dump, data.pairs), name="data")
_JUDGES = evaluation.judge_model, evaluation.judge_sheet, evaluation.judge_read
app.add_typer(_group("Attribution by a model or by people.", *_JUDGES), name="judge")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"capo_jax {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def parse(argv: Sequence[str]) -> Call | None:
    """None if they asked only for help or the version, which is then printed."""
    try:
        call = typer.main.get_command(app).main(list(_with_overrides(argv)), "capo", standalone_mode=False)
    except typer.TyperException as error:
        raise CapoError(f"{error.format_message().rstrip('.')}. --help lists the arguments.") from error
    if not isinstance(call, functools.partial):
        return None
    # The parser takes any word for a value, so `--workdir $UNSET --dry-run` would train.
    values = [one for own in call.keywords.values() for one in (own if isinstance(own, list) else [own])]
    for option, word in itertools.pairwise(_with_overrides(argv)):
        if word.startswith("--") and word in values:
            raise CapoError(f"{option} needs a value. If that starts with dashes, write {option}=VALUE.")
    for option in _WITH_COMMAS:
        if [word.partition("=")[0] for word in argv].count(option) > 1:
            raise CapoError(f"{option} is given more than once. Give it once, with commas between its values.")
    return call


def _with_overrides(argv: Sequence[str]) -> Iterator[str]:
    words = iter(argv)
    for word in words:
        if not word.startswith("--config."):
            yield word
            continue
        key, equals, text = word.removeprefix("--config.").partition("=")
        if not equals and (text := next(words, "--")).startswith("--"):
            raise CapoError(f"{word} needs a value, as in {word}=VALUE.")
        yield from (OVERRIDE, f"{key}={text}")


def main(argv: Sequence[str] | None = None, prepare: Callable[[Call], None] = lambda call: None) -> int:
    """Runs one command in this process, and returns its exit status."""
    show_logs()
    try:
        if call := parse(sys.argv[1:] if argv is None else argv):
            with contextlib.nullcontext() if call.func in _WAITING else progress.watched():
                prepare(call)
                call()
    except CapoError as error:
        print(f"capo: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        if not storage.is_full_disk(error):
            raise
        print(f"capo: The disk is full: {error}. {storage.FULL_DISK}", file=sys.stderr)
        return RunError.exit_status
    return 0


def script() -> None:
    """The entry point of a process that is ours alone, and so may be set up to suit us."""
    try:
        exit_status = main(prepare=process.prepare)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to continue.", file=sys.stderr)
        exit_status = 130
    except BrokenPipeError:  # As in `capo data dump demo | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_status = 141
    gc.freeze()  # Or Python spends seconds looking for cycles on its way out.
    sys.exit(exit_status)
