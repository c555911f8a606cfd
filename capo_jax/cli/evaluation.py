"""capo analyze and capo judge."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from capo_jax import storage
from capo_jax.cli.data import corpus_of
from capo_jax.cli.options import AsJson, CellNumber, Overrides, PagePath, Source, SourceConfig, StoredWorkdir, positive
from capo_jax.console import log, print_json, print_table
from capo_jax.errors import CapoError, unknown

if TYPE_CHECKING:
    from capo_jax.evaluation.judges.judging import Lineup, Trial
    from capo_jax.workdir.folder import Workdir


Split = Annotated[Literal["dev", "test"] | None, Option(help="Default: the run's first.")]
Examples = Annotated[int, Option(min=1, help="Shown of each annotator.")]
MaxItems = Annotated[int | None, Option(min=1, help="Judge a random subset.")]


def analyze(
    source: Source,
    overrides: Overrides,
    config: SourceConfig = None,
    encoder: Annotated[str, Option(help="A BERT.")] = "sentence-transformers/all-MiniLM-L6-v2",
    out: PagePath = None,
    shuffled: Annotated[bool, Option("--shuffle-authors", help="In each item, to see no signal.")] = False,
    seed: int = 0,
    as_json: AsJson = False,
) -> None:
    """Is there a stable annotator signal?"""
    from capo_jax.data.contrasts import shuffle_authors
    from capo_jax.evaluation.annotators import analysis, analysis_page
    from capo_jax.methods.backbone import find_source
    from capo_jax.models.embedder import Embedder

    corpus = corpus_of(source, config, overrides)
    if shuffled:
        splits = {split: tuple(shuffle_authors(items, seed)) for split, items in corpus.splits.items()}
        corpus = dataclasses.replace(corpus, name=f"{corpus.name}, authors shuffled", splits=splits)
    found = analysis.analyze(corpus, functools.partial(Embedder(find_source(encoder)), title="Embedding"), seed)
    if out or not as_json:
        analysis_page.make_page(found).write(
            out or f"analysis-{pathlib.Path(source).stem}{'-shuffled' * shuffled}.html"
        )
    if as_json:
        print_json(found)
        return
    print(analysis_page.verdict(found), end="\n\n")
    rows = [[space, *(f"{value:.2f}" for value in own.values())] for space, own in found["attribution"].items()]
    print_table(["group size", *found["attribution"]["raw"]], rows)
    print(
        "\nVariance between items {item:.3f}, between annotators {annotator:.3f}.".format(**found["variance"]), end=" "
    )
    print(f"Krippendorff's alpha {found['alpha']:.3f}.")


def judge_model(
    workdir: StoredWorkdir,
    model: Annotated[str, Option(help="A hub name or a folder, or the model's name at the endpoint.")],
    endpoint: Annotated[str | None, Option(help="An OpenAI-compatible URL. Its key: OPENAI_API_KEY.")] = None,
    timeout: Annotated[float, Option(parser=positive, metavar="NUMBER", help="Seconds for a request.")] = 60.0,
    retries: Annotated[int, Option(min=0)] = 5,
    cell: CellNumber = None,
    split: Split = None,
    examples: Examples = 5,
    max_items: MaxItems = None,
    seed: int = 0,
    as_json: AsJson = False,
) -> None:
    """Ask a language model."""
    from capo_jax.evaluation.judges import judging
    from capo_jax.evaluation.judges.language_models import EndpointJudge, LocalJudge
    from capo_jax.methods.backbone import Backbone, find_source, make_tokenizer
    from capo_jax.settings.config import make_config
    from capo_jax.workdir.folder import Workdir

    folder = Workdir.open(workdir)
    lineup, trials = _trials(folder, cell, split, examples, max_items, seed)
    judge: judging.Judge
    if endpoint:
        judge = EndpointJudge(endpoint, model, folder.root / "judge" / "answers", timeout, retries)
    else:
        backbone = Backbone.of(make_config({}), find_source(model))
        judge = LocalJudge(backbone.runner({}), make_tokenizer(backbone.source, (own.explanation for own in trials)))
    guesses = judging.ask(judge, lineup, trials)
    report = {"judge": model, "chance": 1 / len(lineup.examples), "methods": judging.accuracies(trials, guesses)}
    verdicts = [{**trial._asdict(), "guess": guess} for trial, guess in zip(trials, guesses, strict=True)]
    path = folder.root / "judge" / f"verdicts-{storage.digest([model, verdicts])}.json"
    storage.write_json(path, {**report, "cell": folder.cell(cell).number, "trials": verdicts})
    log.info("Each verdict is in %s", path)
    _print_report(report, as_json)


def judge_sheet(
    workdir: StoredWorkdir,
    out: Annotated[str, Option(help="A folder for the sheet, the examples and the key.")],
    cell: CellNumber = None,
    split: Split = None,
    examples: Examples = 5,
    max_items: MaxItems = None,
    seed: int = 0,
) -> None:
    """Write a blind sheet for people."""
    from capo_jax.evaluation.judges import sheets
    from capo_jax.workdir.folder import Workdir

    folder = pathlib.Path(out).expanduser()
    sheets.write_sheets(*_trials(Workdir.open(workdir), cell, split, examples, max_items, seed), folder)
    print(
        f"Give each judge {folder / 'sheet.csv'} and {folder / 'examples.csv'}. Keep {folder / 'key.json'} from them."
    )


def judge_read(
    filled: Annotated[list[str], Argument(metavar="SHEETS...", help="One for each judge.")],
    key: Annotated[str, Option(help="The key.json of the sheet.")],
    as_json: AsJson = False,
) -> None:
    """Score filled sheets."""
    from capo_jax.evaluation.judges import sheets

    report = sheets.score_sheets([pathlib.Path(path) for path in filled], pathlib.Path(key))
    _print_report(report, as_json)
    if not as_json:
        if report["agreement"]:
            print("Judges agree on {share:.0%} of rows (mean Cohen's kappa {kappa:.2f}).".format(**report["agreement"]))
        for path, count in report["blank"].items():
            if count:
                print(f"{path}: {count} rows are blank, and were not scored.")


def _trials(
    workdir: Workdir, cell: int | None, split: str | None, examples: int, max_items: int | None, seed: int
) -> tuple[Lineup, list[Trial]]:
    """The human's explanation and each method's first sample, on a seeded choice of items."""
    from capo_jax import seeds
    from capo_jax.evaluation.item_scores import HUMAN
    from capo_jax.evaluation.judges.judging import Trial, line_up
    from capo_jax.methods.inputs import Inputs
    from capo_jax.methods.table import METHODS
    from capo_jax.settings.config import make_config
    from capo_jax.workdir.cells import read_scores

    _, record = workdir.finished(cell)
    config = make_config(record["settings"], is_stored=True)
    split = split or config.eval.splits[0]
    if split not in config.eval.splits:
        raise unknown("split of this run", split, config.eval.splits)
    corpus = Inputs(config).whole_corpus
    rows = read_scores(workdir.root, record)["generations"]
    rows = [row for row in rows if row["split"] == split and METHODS[row["method"]].explains]
    if not rows:
        raise CapoError(f"No method of this run wrote explanations on {split}.")
    kept = set(sorted({row["item"] for row in rows}, key=lambda item: seeds.derive(seed, item))[:max_items])
    generated = [Trial(*(row[field] for field in Trial._fields)) for row in rows if row["item"] in kept]
    items = {item.id: item for item in corpus.splits[split]}
    cases = dict.fromkeys((trial.annotator, trial.item) for trial in generated)
    human = [Trial(HUMAN, name, item, " ".join(items[item].by(name)[0].explanation.split())) for name, item in cases]
    return line_up(corpus.splits, split, human + generated, examples, seed)


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    from capo_jax.evaluation.item_scores import HUMAN

    if as_json:
        print_json(report)
        return
    rows = [
        [m["method"], f"{m['accuracy']:.3f}", f"[{m['low']:.3f}, {m['high']:.3f}]", m["trials"], m["unanswered"]]
        for m in sorted(report["methods"], key=lambda m: m["method"] != HUMAN)
    ]
    print_table(["text", "accuracy", "95% interval", "trials", "no answer"], rows)
    print(f"\nChance is {report['chance']:.2f}. A judge near chance on the human text says nothing of the models.")
