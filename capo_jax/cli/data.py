"""capo data check, dump and pairs."""

import argparse
import json

from capo_jax.console import log, print_table
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Corpus
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.summary import summarize
from capo_jax.settings.config import load_config, make_config, parse_override


def corpus_of(args: argparse.Namespace) -> Corpus:
    """`args.source`, read as the `data.` keys of the config and its overrides say."""
    overrides = {key: parse_override(key, text) for key, text in args.overrides.items()}
    config = load_config(args.config, overrides) if args.config else make_config(overrides)
    return load_corpus(args.source, ReadOptions.of(config.data))


def check(args: argparse.Namespace) -> None:
    summary = summarize(corpus_of(args))
    if args.json:
        print(json.dumps(summary, indent=2))
        return
    for name, roles in summary["columns"].items():
        print(f"{name}, read as {summary['layouts'][name]}" if name in summary["layouts"] else name)
        print_table(["column", "taken for"], roles.items(), text_columns=2)
        print()
    columns = [
        {name: counts[name] for name in ("items", "annotations", "annotators")}
        | {f"pairs: {name}": count for name, count in counts["pairs"].items()}
        | {f"label {name}": count for name, count in counts["labels"].items()}
        for counts in summary["splits"].values()
    ]
    print_table([args.source, *summary["splits"]], ([name, *(c[name] for c in columns)] for name in columns[0]))
    traits = f" Annotator traits: {', '.join(summary['traits'])}." if summary["traits"] else ""
    print(f"\nThe split is {summary['split']}, and the labels are {summary['scale']}.{traits}")
    print(f"One prompt and response:\n\n{summary['example']}\n")
    for warning in summary["warnings"]:
        print(f"Warning: {warning}")


def dump(args: argparse.Namespace) -> None:
    corpus = corpus_of(args)
    for warning in corpus.notes.get("warnings", []):
        log.warning("%s", warning)
    for split, items in corpus.splits.items():
        for item in items:
            for annotation in item.annotations:
                fields = {name: value for name, value in annotation._asdict().items() if value or name != "round"}
                del fields["intensity"]  # A dump reads back with no options, and this would need one.
                print(json.dumps({"split": split, "item": item.id, **fields, "inputs": item.inputs}))


def pairs(args: argparse.Namespace) -> None:
    from capo_jax.cli.configs import config_of
    from capo_jax.sweeps.experiment import Experiment

    experiment = Experiment(config_of(args), dry=True)
    task, policy = experiment.corpus.task, experiment.contrast_policy
    # Unless the chat template is off, the model's files say whether there is one.
    prompt_of = experiment.codec.prompt_text if experiment.config.model.chat_template else task.prompt
    for item in experiment.corpus.splits[args.split]:
        for target in (a for a in item.annotations if a.annotator in experiment.annotators):
            for contrast in (item.annotations[index] for index in sorted(policy.contrasts(item, target))):
                chosen, rejected = (task.response(a.label, a.explanation) for a in (target, contrast))
                pair = {"prompt": prompt_of(item.inputs), "chosen": chosen, "rejected": rejected}
                print(json.dumps({**pair, "item": item.id, "annotator": target.annotator}))
