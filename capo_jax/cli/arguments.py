"""Every command's arguments. Imports nothing but the standard library."""

import argparse
import math
import sys
from collections.abc import Sequence
from typing import Any

from capo_jax import __version__

_OVERRIDE = "--config."
_PARTS = ("biases", "influence", "alternatives")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """`overrides` holds each `--config.a.b=value` as text, and `handler` names a "module:function"."""
    parser = _parser()
    plain, overrides = [], {}
    words = iter(sys.argv[1:] if argv is None else argv)
    for word in words:
        if not word.startswith(_OVERRIDE):
            plain.append(word)
            continue
        key, equals, text = word.removeprefix(_OVERRIDE).partition("=")
        value = text if equals else next(words, "--")
        if not equals and value.startswith("--"):
            parser.error(f"{word} needs a value, as in {word}=VALUE")
        overrides[key] = value
    args, rest = parser.parse_known_args(plain)
    if rest and rest[0] in _PARTS and getattr(args, "part", "") is None:
        args.part = rest.pop(0)  # Python 3.11's argparse misses an optional positional that follows a flag.
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if overrides and "config" not in args:
        parser.error(f"this command takes no {_OVERRIDE}{next(iter(overrides))}")
    args.overrides = overrides
    return args


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def _share(text: str) -> float:
    if _positive(text) > 1:
        raise argparse.ArgumentTypeError(f"expected a share such as 0.4, not {text!r}")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _cells(text: str) -> list[int]:
    try:
        return sorted({int(part) for part in text.split(",")})
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a cell's number, or several such as 0,1,4, not {text!r}") from None


# Arguments that several commands share.
_SHARED: dict[str, dict[str, Any]] = {
    "--config": {"required": True, "help": "a shipped config's name or a file; --config.a.b=value overrides a key"},
    "--workdir": {"required": True, "help": "where all files go: a folder or a gs:// path"},
    "workdir": {"help": "the work directory of a run or a sweep"},
    "source": {"help": "a data set's name (demo, varierr, paraphrase, ...), a file or a folder"},
    "--json": {"action": "store_true", "help": "print JSON"},
    "--cell": {"type": int, "help": "the cell of a sweep, counting from 0"},
    "--cells": {"type": _cells, "dest": "cells", "metavar": "N[,N...]", "help": "only these cells, counting from 0"},
    "--no-check": {"action": "store_true", "help": "do not first check the models and the work directory"},
    "--dry-run": {"action": "store_true", "help": "print what would be done, and do nothing"},
    "--replace": {"action": "store_true", "help": "drop the folder's cells that this command does not name"},
    "--seed": {"type": int, "default": 0},
    "--max-restarts": {"type": _whole, "default": 20, "help": "give up after this many (default: %(default)s)"},
    "--method": {"default": "capo", "help": "which trained method (default: %(default)s)"},
}


def _command(
    commands: Any, name: str, handler: str, about: str, *shared: str, models: bool = False
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    parser.set_defaults(handler=handler, uses_models=models)
    for argument in shared:
        parser.add_argument("--cell" if argument == "--cells" else argument, **_SHARED[argument])
    if "source" in shared:
        parser.add_argument("--config", help="for its data.* keys; --config.data.key=value also works without it")
    return parser


def _group(commands: Any, name: str, about: str) -> Any:
    return commands.add_parser(name, help=about, description=about).add_subparsers(required=True, metavar="COMMAND")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="capo", description="Train language models to answer as one annotator.")
    parser.add_argument("--version", action="version", version=f"capo_jax {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (_add_runs, _add_hardware, _add_launchers, _add_data, _add_models, _add_feedback, _add_evaluation):
        add(commands)
    return parser


def _add_runs(commands: Any) -> None:
    shared = "--config", "--replace"
    _command(commands, "run", "runs:run", "train and evaluate one experiment", *shared, "--workdir", models=True)
    about = "run every cell of a grid"
    sweep = _command(commands, "sweep", "runs:sweep", about, *shared, "--dry-run", "--cells", models=True)
    sweep.add_argument("--workdir", help=_SHARED["--workdir"]["help"])
    _command(commands, "status", "status:status", "the state and disk use of each cell", "workdir", "--json")
    merge = _command(commands, "merge", "runs:merge", "join work directories, or folders of results")
    merge.add_argument("workdirs", nargs="+", metavar="workdir")
    merge.add_argument("--out", required=True, help="a new folder, or a work directory that gains their cells")
    clean = _command(commands, "clean", "status:clean", "list the files that no result needs", "workdir")
    clean.add_argument("--yes", action="store_true", help="delete them")
    report = _command(commands, "report", "runs:report", "write the report again", "workdir")
    report.add_argument("--select", default="", help="the dev metric that chooses settings (default: NLL)")
    report.add_argument("--predict", type=_sizes, default=(), help="sizes that the laws predict for, as in 1e9,12e9")


def _sizes(text: str) -> tuple[float, ...]:
    try:
        sizes = sorted(set(map(float, text.split(","))))
    except ValueError:
        sizes = []
    if not sizes or not all(1000 <= size <= 1e15 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of parameter counts, such as 1e9,12e9")
    return tuple(sizes)


def _add_hardware(commands: Any) -> None:
    doctor = _command(commands, "doctor", "doctor:doctor", "check a new machine or slice", "--json", models=True)
    doctor.add_argument("--workdir", help="the folder or gs:// path to check (default: a temporary folder)")

    plan = _command(
        commands, "plan", "plan:plan", "will it fit, and at what cost", "--config", "--cell", "--json", models=True
    )
    plan.add_argument("--topology", help="compile for these: h100-8, v5e-16, or h100 for the fewest that fit")
    plan.add_argument(
        "--utilization", type=_share, default=0.3, help="of the peak, for chip-hours (default: %(default)s)"
    )
    plan.add_argument(
        "--memory-gib", type=_positive, help="that JAX may use of a device (default: the topology's, or here)"
    )
    plan.add_argument(
        "--peak-tflops",
        type=_positive,
        help="of a device (default: the topology's in the model's dtype, or a TPU v5e's)",
    )

    bench = _command(
        commands, "bench", "bench:bench", "the speed of each stage", "--config", "--cell", "--json", models=True
    )
    bench.add_argument(
        "--parts",
        default="capo,sft,reference,decoding,pipeline",
        help="what to time: these, prediction, scaling and cell. capo is always timed (default: %(default)s)",
    )
    bench.add_argument("--seconds", type=_positive, default=20.0, help="for each part (default: %(default)s)")
    bench.add_argument("--trace", metavar="FOLDER", help="write a profiler trace of the CAPO steps here")


def _add_launchers(commands: Any) -> None:
    _command(
        commands, "fetch", "launch:fetch", "download a config's data and models", "--config", "--cells", models=True
    )
    launch = _group(commands, "launch", "run a sweep on a cluster")
    shared = "--config", "--workdir", "--cells", "--dry-run", "--no-check"
    slurm = _command(launch, "slurm", "launch:slurm", "submit a job array over the cells", *shared, "--max-restarts")
    slurm.add_argument("--nodes", type=_count, default=1, help="for each cell")
    slurm.add_argument("--gpus", type=_whole, default=0, help="on each node")
    slurm.add_argument("--cpus", type=_count, help="on each node")
    slurm.add_argument("--memory", type=_count, metavar="GIB", help="on each node")
    slurm.add_argument(
        "--time", default="4:00:00", help="the limit, at which a cell is requeued (default: %(default)s)"
    )
    slurm.add_argument(
        "--grace", type=_count, default=180, help="seconds for saving before the limit (default: %(default)s)"
    )
    slurm.add_argument("--parallel", type=_count, help="the most cells to run at once")
    slurm.add_argument("--partition")
    slurm.add_argument("--account")
    slurm.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help="any other: --sbatch=--qos=long")

    tpu = _command(
        launch, "tpu", "launch:tpu", "take a Cloud TPU slice, run, and give it back", *shared, "--max-restarts"
    )
    tpu.add_argument("--topology", help="such as v5e-16, or v5e for the smallest that fits (default: hardware.devices)")
    tpu.add_argument("--project", required=True)
    tpu.add_argument("--zone", required=True)
    tpu.add_argument("--spot", action="store_true")
    tpu.add_argument("--name", help="of the queued resource (default: made from the work directory)")
    tpu.add_argument("--runtime-version", help="default: Cloud TPU's for the slice")
    tpu.add_argument("--poll-seconds", type=_whole, default=30)
    tpu.add_argument(
        "--gcloud", action="append", default=[], metavar="FLAG", help="passed on to gcloud: --gcloud=--reserved"
    )

    _command(launch, "wandb", "launch:wandb", "register a W&B sweep and start an agent", *shared)


def _add_evaluation(commands: Any) -> None:
    about = "is there a stable annotator signal?"
    analyze = _command(commands, "analyze", "evaluation:analyze", about, "source", "--json", "--seed", models=True)
    analyze.add_argument(
        "--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT (default: %(default)s)"
    )
    analyze.add_argument("--out", help="the page to write (default: analysis-SOURCE.html, or none with --json)")
    analyze.add_argument(
        "--shuffle-authors", action="store_true", help="within each item, to see what no signal looks like"
    )

    audit = _command(commands, "audit", "audit:audit", "the quality of each annotator", "source", "--json")
    audit.add_argument("--out", help="the page to write (default: audit-SOURCE.html, or none with --json)")

    judge, shared = _group(commands, "judge", "attribution by a model or by people"), ("workdir", "--cell", "--seed")
    model = _command(judge, "model", "evaluation:judge_model", "ask a language model", *shared, "--json", models=True)
    model.add_argument("--model", required=True, help="a hub name or a folder, or the model's name at the endpoint")
    model.add_argument("--endpoint", help="an OpenAI-compatible URL. The key is read from OPENAI_API_KEY")
    model.add_argument("--timeout", type=_positive, default=60.0, help="seconds for a request (default: %(default)s)")
    model.add_argument("--retries", type=_whole, default=5)
    sheet = _command(judge, "sheet", "evaluation:judge_sheet", "write a blind sheet for people", *shared)
    sheet.add_argument("--out", required=True, help="a folder for the sheet, the examples and the key")
    for parser in model, sheet:
        parser.add_argument("--split", choices=("dev", "test"), help="default: the run's first")
        parser.add_argument("--examples", type=_count, default=5, help="shown of each annotator (default: %(default)s)")
        parser.add_argument("--max-items", type=_count, help="judge a random subset")
    read = _command(judge, "read", "evaluation:judge_read", "score filled sheets", "--json")
    read.add_argument("sheets", nargs="+", help="one for each judge")
    read.add_argument("--key", required=True)


def _add_data(commands: Any) -> None:
    data = _group(commands, "data", "look at a data set")
    _command(data, "check", "data:check", "counts and warnings", "source", "--json")
    _command(data, "dump", "data:dump", "every annotation, as JSON lines", "source")
    pairs = _command(
        data, "pairs", "data:pairs", "preference pairs, as JSON lines in TRL's format", "--config", models=True
    )
    pairs.add_argument("--split", choices=("train", "dev", "test"), default="train")


def _add_models(commands: Any) -> None:
    score = _command(commands, "score", "models:score", "log-probabilities of responses", models=True)
    score.add_argument("--model", required=True, help="a hub name, a folder or a size preset")
    score.add_argument("--input", required=True, help='JSON lines: {"prompt": ..., "responses": [...]}')
    score.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")

    about = "labels and explanations for new items"
    generate = _command(commands, "generate", "models:generate", about, "workdir", "--method", "--cell", models=True)
    generate.add_argument("--annotator", required=True, help="a name, or a blend such as Ann1=0.7,Ann2=0.3")
    generate.add_argument("--input", required=True, help="JSON lines, each with an item's inputs")
    generate.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    generate.add_argument("--seed", **_SHARED["--seed"])

    about = "a PEFT adapter, or a merged Hugging Face model"
    export = _command(commands, "export", "models:export", about, "workdir", "--method", "--cell", models=True)
    export.add_argument("--annotator", required=True, help="a name, or a blend such as Ann1=0.7,Ann2=0.3")
    export.add_argument("--out", required=True, help="a new or empty folder")
    export.add_argument("--merge", action="store_true", help="write the whole model, with the adapter added in")

    about = "what an annotator's model has learnt"
    shared = "workdir", "--method", "--cell", "--json"
    inspect = _command(commands, "inspect", "inspection:inspect", about, *shared, models=True)
    inspect.add_argument("part", nargs="?", choices=_PARTS, help="default: all three")
    inspect.add_argument("--annotator", required=True)
    inspect.add_argument("--out", help="the page to write (default: inspect-ANNOTATOR.html, or none with --json)")
    of_influence = inspect.add_argument_group("the question for influence")
    of_influence.add_argument(
        "--behaviour",
        choices=("likelihood", "label", "margin"),
        default="label",
        help="of their responses (default: label)",
    )
    of_influence.add_argument(
        "--counterfactual", choices=("drop", "upweight"), default="drop", help="for an annotation (default: drop)"
    )
    of_influence.add_argument("--item", action="append", default=[], help="a held-out item's id (default: all of dev)")


def _add_feedback(commands: Any) -> None:
    about = "learn a new person, or corrections, from a few annotations"
    adapt = _command(commands, "adapt", "feedback:adapt", about, "--cell", models=True)
    adapt.add_argument("start", metavar="RUN", help="the work directory to go on from. It is left as it is")
    adapt.add_argument("--annotator", required=True, help="whose annotations to use")
    adapt.add_argument("--input", required=True, help="a file, a folder or a data set's name")
    adapt.add_argument("--workdir", **_SHARED["--workdir"])
    adapt.add_argument("--method", default="", help="the model to go on from, or base (default: own, shared or pooled)")
    adapt.set_defaults(config=None)  # It takes overrides, such as --config.adapt.epochs=4.

    about = "accept or rewrite a model's answers, the least certain first"
    correct = _command(commands, "correct", "feedback:correct", about, "workdir", "--method", "--cell", models=True)
    correct.add_argument("--annotator", required=True, help="whose model answers, and who corrects it")
    correct.add_argument("--input", required=True, help="JSON lines, each with an item's inputs")
    correct.add_argument("--out", required=True, help="a .jsonl file for `capo adapt`. An earlier one is continued")
