"""capo analyze and capo judge."""

import argparse
import dataclasses
import functools
import pathlib
from typing import Any

from capo_jax import seeds, storage
from capo_jax.cli.data import corpus_of
from capo_jax.console import log, print_json, print_table
from capo_jax.data.contrasts import shuffle_authors
from capo_jax.errors import CapoError, unknown
from capo_jax.evaluation.annotators import analysis, analysis_page
from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.evaluation.judges import judging, sheets
from capo_jax.evaluation.judges.judging import Lineup, Trial
from capo_jax.evaluation.judges.language_models import EndpointJudge, LocalJudge
from capo_jax.methods.backbone import Backbone, find_source
from capo_jax.methods.table import METHODS
from capo_jax.models.embedder import Embedder
from capo_jax.settings.config import make_config
from capo_jax.sweeps.experiment import Experiment
from capo_jax.workdir.folder import Workdir


def analyze(args: argparse.Namespace) -> None:
    corpus = corpus_of(args)
    if args.shuffle_authors:
        splits = {split: tuple(shuffle_authors(items, args.seed)) for split, items in corpus.splits.items()}
        corpus = dataclasses.replace(corpus, name=f"{corpus.name}, authors shuffled", splits=splits)
    embed = functools.partial(Embedder(find_source(args.encoder)), title="Embedding")
    found = analysis.analyze(corpus, embed, args.seed)
    if args.out or not args.json:
        path = args.out or f"analysis-{pathlib.Path(args.source).stem}{'-shuffled' * args.shuffle_authors}.html"
        storage.write_text(path, analysis_page.make_page(found).html())
        log.info("The page is %s", path)
    if args.json:
        print_json(found)
        return
    print(analysis_page.verdict(found), end="\n\n")
    rows = [[space, *(f"{value:.2f}" for value in own.values())] for space, own in found["attribution"].items()]
    print_table(["group size", *found["attribution"]["raw"]], rows)
    print(
        "\nVariance between items {item:.3f}, between annotators {annotator:.3f}.".format(**found["variance"]), end=" "
    )
    print(f"Krippendorff's alpha {found['alpha']:.3f}.")


def judge_model(args: argparse.Namespace) -> None:
    workdir = Workdir.open(args.workdir)
    lineup, trials = _trials(workdir, args)
    judge: judging.Judge
    if args.endpoint:
        judge = EndpointJudge(args.endpoint, args.model, workdir.root / "judge" / "answers", args.timeout, args.retries)
    else:
        backbone = Backbone(make_config({}), find_source(args.model))
        judge = LocalJudge(backbone.runner({}), backbone.make_tokenizer(trial.explanation for trial in trials))
    guesses = judging.ask(judge, lineup, trials)
    report = {"judge": args.model, "chance": 1 / len(lineup.examples), "methods": judging.accuracies(trials, guesses)}
    verdicts = [{**trial._asdict(), "guess": guess} for trial, guess in zip(trials, guesses, strict=True)]
    path = workdir.root / "judge" / f"verdicts-{storage.digest([args.model, verdicts])}.json"
    storage.write_json(path, {**report, "cell": workdir.cell(args.cell).index, "trials": verdicts})
    log.info("Each verdict is in %s", path)
    _print_report(report, args.json)


def judge_sheet(args: argparse.Namespace) -> None:
    out = pathlib.Path(args.out).expanduser()
    sheets.write_sheets(*_trials(Workdir.open(args.workdir), args), out)
    print(f"Give each judge {out / 'sheet.csv'} and {out / 'examples.csv'}. Keep {out / 'key.json'} from them.")


def judge_read(args: argparse.Namespace) -> None:
    report = sheets.score_sheets([pathlib.Path(path) for path in args.sheets], pathlib.Path(args.key))
    _print_report(report, args.json)
    if not args.json:
        if report["agreement"]:
            print("Judges agree on {share:.0%} of rows (mean Cohen's kappa {kappa:.2f}).".format(**report["agreement"]))
        for path, count in report["blank"].items():
            if count:
                print(f"{path}: {count} rows are blank, and were not scored.")


def _trials(workdir: Workdir, args: argparse.Namespace) -> tuple[Lineup, list[Trial]]:
    """The human's explanation and each method's first sample, on a seeded choice of items."""
    _, record = workdir.finished(args.cell)
    config = make_config(record["settings"])
    split = args.split or config.eval.splits[0]
    if split not in config.eval.splits:
        raise unknown("split of this run", split, config.eval.splits)
    corpus = Experiment(config).whole_corpus
    rows = storage.read_json(workdir.root / record["scores"])["generations"]
    rows = [row for row in rows if row["split"] == split and METHODS[row["method"]].explains]
    if not rows:
        raise CapoError(f"No method of this run wrote explanations on {split}.")
    kept = set(sorted({row["item"] for row in rows}, key=lambda item: seeds.derive(args.seed, item))[: args.max_items])
    generated = [Trial(*(row[field] for field in Trial._fields)) for row in rows if row["item"] in kept]
    items = {item.id: item for item in corpus.splits[split]}
    cases = dict.fromkeys((trial.annotator, trial.item) for trial in generated)
    human = [Trial(HUMAN, name, item, " ".join(items[item].by(name)[0].explanation.split())) for name, item in cases]
    return Lineup(corpus.splits["train"], args.examples, args.seed), human + generated


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    rows = [
        [m["method"], f"{m['accuracy']:.3f}", f"[{m['low']:.3f}, {m['high']:.3f}]", m["trials"], m["unanswered"]]
        for m in sorted(report["methods"], key=lambda m: m["method"] != HUMAN)
    ]
    print_table(["text", "accuracy", "95% interval", "trials", "no answer"], rows)
    print(f"\nChance is {report['chance']:.2f}. A judge near chance on the human text says nothing of the models.")
