"""capo data check, dump and pairs."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Literal

from capo_jax.cli.options import AsJson, Config, Overrides, Source, SourceConfig
from capo_jax.console import log, print_table

if TYPE_CHECKING:
    from capo_jax.data.corpus import Corpus

_ANNOTATORS_SHOWN = 30


def corpus_of(source: str, config: str | None, overrides: list[str]) -> Corpus:
    """`source`, read as the `data.` keys of the config and its overrides say."""
    from capo_jax.data.builders import load_corpus
    from capo_jax.data.files.options import ReadOptions
    from capo_jax.settings.config import make_config, parse_overrides, read_config_file

    settings = make_config((read_config_file(config).settings if config else {}) | parse_overrides(overrides))
    return load_corpus(source, ReadOptions.of(settings.data))


def check(source: Source, overrides: Overrides, config: SourceConfig = None, as_json: AsJson = False) -> None:
    """Counts and warnings."""
    from capo_jax.data.summary import summarize

    summary = summarize(corpus_of(source, config, overrides))
    if as_json:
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
    print_table([source, *summary["splits"]], ([name, *(c[name] for c in columns)] for name in columns[0]))
    _print_written(summary["written"])
    traits = f" Annotator traits: {', '.join(summary['traits'])}." if summary["traits"] else ""
    print(f"\nThe split is {summary['split']}, and the labels are {summary['scale']}.{traits}")
    print(f"One prompt and response:\n\n{summary['example']}\n")
    for warning in summary["warnings"]:
        print(f"Warning: {warning}")


def _print_written(written: dict[str, dict[str, int]]) -> None:
    print()
    rows = [[name, *counts.values()] for name, counts in written.items()]
    print_table(["annotator", "train", "dev", "test", "words in train"], rows[:_ANNOTATORS_SHOWN])
    if rest := rows[_ANNOTATORS_SHOWN:]:
        print(f"{len(rest):,} more have at most {rest[0][1]:,} annotations in train. --json lists everyone.")


def dump(source: Source, overrides: Overrides, config: SourceConfig = None) -> None:
    """Every annotation, as JSON lines."""
    corpus = corpus_of(source, config, overrides)
    for warning in corpus.notes.get("warnings", []):
        log.warning("%s", warning)
    for split, items in corpus.splits.items():
        for item in items:
            for annotation in item.annotations:
                fields = {name: value for name, value in annotation._asdict().items() if value or name != "round"}
                del fields["intensity"]  # A dump reads back with no options, and this would need one.
                print(json.dumps({"split": split, "item": item.id, **fields, "inputs": item.inputs}))


def pairs(config: Config, overrides: Overrides, split: Literal["train", "dev", "test"] = "train") -> None:
    """Preference pairs, as JSON lines in TRL's format."""
    from capo_jax.cli.configs import config_of
    from capo_jax.methods.inputs import Inputs, Library

    cell = Inputs(config_of(config, overrides), Library(dry=True))
    task, policy = cell.corpus.task, cell.contrast_policy
    # Unless the chat template is off, the model's files say whether there is one.
    prompt_of = cell.language_model.codec.prompt_text if cell.config.model.chat_template else task.prompt
    for item in cell.corpus.splits[split]:
        for target in (a for a in item.annotations if a.annotator in cell.annotators):
            for contrast in (item.annotations[index] for index in sorted(policy.contrasts(item, target))):
                chosen, rejected = (task.response(a.label, a.explanation) for a in (target, contrast))
                pair = {"prompt": prompt_of(item.inputs), "chosen": chosen, "rejected": rejected}
                print(json.dumps({**pair, "item": item.id, "annotator": target.annotator}))
