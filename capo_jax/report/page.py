"""The report's page, section by section."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
from etils import epath

from capo_jax import pages, storage
from capo_jax.console import log
from capo_jax.data import crowds
from capo_jax.errors import CapoError, Damaged, unknown
from capo_jax.evaluation import item_scores
from capo_jax.evaluation.metrics.table import shown_in
from capo_jax.methods.table import METHODS, headline_pairs
from capo_jax.report import ablations, caveats, crowd, details, figures, gains, labels, laws, receipts, tuning, verdicts
from capo_jax.report.ladders import Findings, findings_of
from capo_jax.report.selection import favours_caricature
from capo_jax.report.writer import Writer
from capo_jax.scaling.laws import LEAST
from capo_jax.storage import Record
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import Results

LAWS_FILE = "laws.csv"

_INTERVALS = (
    "Intervals are paired, at 95%. Where several seeds ran they cover seeds and held-out items, and otherwise items "
    "only. Those over people also cover the choice of annotators. The primary comparison stands alone. Any other is "
    "called detectable only after a correction."
)


class Report(NamedTuple):
    path: epath.Path
    sentences: list[str]  # Those that it opens with.
    datasets: list[Findings]


def write_report(results: Results, selection: str = "", sizes: Sequence[float] = ()) -> Report:
    """Laws predict for `sizes`, in parameters. Figures of results need only the top-level files."""
    workdir, finished = results.workdir, set(results.totals.cell)
    if not finished:
        raise CapoError(f"No cell of {workdir.root} has finished, so there is nothing to report.")
    if selection and selection not in item_scores.metric_names(results.scores):
        raise unknown("metric to select by", selection, item_scores.metric_names(results.scores))
    if favours_caricature(selection):
        raise CapoError(f"{selection} would choose the worst caricature. Leave --select out, to choose by dev NLL.")
    datasets = findings_of(results, selection)
    fitted = [series for findings in datasets for series in laws.fit(findings)]
    if sizes and not fitted:
        raise CapoError(f"--predict needs a law, and no ladder of {workdir.root} has a loss at {LEAST} sizes.")
    sentences = [*_verdicts(datasets, True), *(text for series in fitted for text in laws.sentences(series, sizes))]

    page = pages.Page(f"Scaling report: {workdir.name}")
    writer = Writer(page, workdir.root / "report")
    for sentence in sentences:
        page.text(sentence, "lead")
    if missing := [str(cell.number) for cell in workdir.cells if cell.number not in finished]:
        page.text(f"Missing: cell {', '.join(missing)} of {len(workdir.cells)}. The last table says why.", "warning")
    writers = [dataclasses.replace(writer, suffix=_suffix(findings)) for findings in datasets]
    with pages.plotting():
        for own, findings in zip(writers, datasets, strict=True):
            _answer(own, findings)
        _in_full(page, datasets, sentences)
        for own, findings in zip(writers, datasets, strict=True):
            own_laws = functools.partial(_laws, fitted=[x for x in fitted if x.findings is findings], sizes=sizes)
            of_answers = (_gains, own_laws, _costs, _crowd, _levels, _ablations) if findings.answering else ()
            for section in (*of_answers, _labels, _tuning, _choices, _receipts, details.curves, details.generations):
                try:
                    section(own, findings)
                except Damaged as error:  # Only curves and generations read more than the tables.
                    log.warning("%s The report goes without it.", error)
                    page.text(f"A section is left out. {error}", "warning")
    page.heading("Cells")
    writer.table("cells", (_cell_row(results, cell, cell.number in finished) for cell in workdir.cells))
    if rows := [row for series in fitted for row in laws.law_rows(series)]:
        storage.write_sheet(workdir.root / LAWS_FILE, list(rows[0]), rows)
    else:
        storage.remove(workdir.root / LAWS_FILE)
    return Report(writer.finish(), sentences, datasets)


def _suffix(findings: Findings) -> str:
    is_alone = not findings.version and findings.results.totals.dataset.nunique() == 1
    return "" if is_alone else "-" + re.sub(r"\W+", "_", findings.name)


def _verdicts(datasets: Sequence[Findings], is_brief: bool) -> list[str]:
    found = []
    for findings, ladder in ((own, each) for own in datasets for each in own.ladders):
        ran = {method for rung in ladder.rungs for method in rung.totals.method.unique()}
        if ran.intersection(findings.answering):
            found += verdicts.paragraphs(findings, ladder, is_brief)
        if ran.intersection(labels.methods_of(findings)):
            found.append(labels.verdict(findings, ladder))
    return list(dict.fromkeys(found))


def _answer(writer: Writer, findings: Findings) -> None:
    """The figure of what the verdict leads with."""
    ran = [pair for pair in findings.claims if any(pair in gains.ran(findings, own) for own in findings.ladders)]
    compared: dict[str, list[tuple[str, str]]] = {}
    for method in dict(ran):
        for metric, control in verdicts.leading(findings, [pair for pair in ran if pair[0] == method]).items():
            compared.setdefault(metric, []).append((method, control))
    if compared:
        caption = f"{findings.name} ({findings.split}): each method minus its control, with 95% intervals."
        writer.figure("answer", figures.gains(findings, compared), caption)


def _in_full(page: pages.Page, datasets: Sequence[Findings], said: Sequence[str]) -> None:
    page.heading("The verdict in full, and its limits")
    for sentence in (own for own in _verdicts(datasets, False) if own not in said):
        page.text(sentence)
    for findings in datasets:
        name = f"{findings.name}: " if len(datasets) > 1 else ""
        for warning in caveats.warnings(findings):
            page.text(name + warning, "warning")
        page.text(name + " ".join(caveats.notes(findings)))
    page.text(_INTERVALS)


def _gains(writer: Writer, findings: Findings) -> None:
    if rows := [row for ladder in findings.ladders for row in gains.gain_rows(findings, ladder)]:
        writer.page.heading(f"{findings.name}: what CAPO adds")
        controls = dict.fromkeys(name for _, name in findings.claims)
        about = (f"{name} is {METHODS[name].title}." for name in controls if METHODS[name].title)
        caption = f"CAPO minus each control, on {findings.split}. {' '.join(about)}"
        writer.figure("gains", figures.gains(findings, dict.fromkeys(findings.compared, findings.claims)), caption)
        shown_columns = ["ladder", "model", "comparison", "metric", "estimate", "low", "high"]
        shown_columns += ["low_people", "high_people", "detectable", "items", "seeds"]
        beside = (" - ".join(findings.claims[0]), findings.main_metric)
        first = [row for row in rows if row["primary"]]
        first += [row for row in rows if (row["comparison"], row["metric"]) == beside and not row["primary"]]
        shown_columns += ["fault"] * any(row["fault"] for row in first)
        writer.page.table(shown_columns, ([row[name] for name in shown_columns] for row in first))
        writer.table("gains", rows, "Above are NLL, which is primary, and the paper's measure. All, with corrections")
    rows = [row for ladder in findings.ladders for row in gains.fit_rows(findings, ladder)]
    writer.table("fits", rows, "Trends with size. A slope is for each tenfold growth, and with one seed is no claim")


def _laws(writer: Writer, findings: Findings, fitted: Sequence[laws.Series], sizes: Sequence[float]) -> None:
    if fitted:
        writer.page.heading(f"{findings.name}: laws")
    for number, series in enumerate(own for own in fitted if own.methods):
        amounts = " Each line has its number of examples, and the band is of the most." * (len(series.ladders) > 1)
        caption = (
            f"{series.name}, on {findings.split}. Points are seeds. The band covers items, seeds and the law's own "
            f"misfit, at 95%. The cross is what a law predicts for the last point without having seen it.{amounts}"
        )
        writer.figure(f"laws-{number}", laws.figure(series, sizes), caption)
    predictions = [row for series in fitted for row in laws.prediction_rows(series, sizes)]
    if of_nll := [row for row in predictions if row["metric"] == "nll"]:
        writer.page.table(list(of_nll[0]), (list(row.values()) for row in of_nll))
    writer.table("predictions", predictions, "The predictions for every loss")
    writer.table("laws", (row for series in fitted for row in laws.law_rows(series)), "Each law, and its backtest")


def _costs(writer: Writer, findings: Findings) -> None:
    human = "The human's own level is dashed: above it is exaggeration."
    if findings.main_metric == "attribution" and any(gains.ran(findings, each) for each in findings.ladders):
        caption = f"Attribution against its cost. {human} NLL compares only within one tokenizer."
        writer.figure("trade_off", figures.trade_off(findings), caption)
    if rows := [row for ladder in findings.ladders for row in gains.temperature_rows(findings, ladder)]:
        caption = f"Each method along its temperatures. It is better only where its curve lies above. {human}"
        writer.figure("temperatures", figures.temperatures(findings), caption)
        writer.table("temperatures", rows, "The points of those curves")


def _crowd(writer: Writer, findings: Findings) -> None:
    for number, ladder in enumerate(findings.ladders):
        rung = ladder.rungs[-1]
        ran = (each for each in findings.results.receipts if each["cell"] in rung.cells)
        written = pd.DataFrame(list(map(crowd.items_labelled, ran))).mean()
        pairs, metrics = headline_pairs(findings.answering), list(dict.fromkeys([findings.main_metric, "nll"]))
        if len(written) <= crowds.CROWD:
            continue
        if rows := list(crowd.band_rows(rung.scores, written.round().astype(int).to_dict(), pairs, metrics)):
            writer.page.heading(f"{findings.name}: the crowd of {len(written):,}, with {rung.model}")
            caption = "The gain against how much each annotator wrote, over those whom both methods serve."
            writer.figure(f"crowd-{number}", crowd.figure(rows), caption)
            writer.table(f"crowd-{number}", rows, "The bands")


def _tuning(writer: Writer, findings: Findings) -> None:
    tuned = [(own, rows) for own in findings.ladders if len(rows := tuning.trials(findings.results.tuning, own))]
    if tuned:
        writer.page.heading(f"{findings.name}: tuning")
    for number, (ladder, rows) in enumerate(tuned):
        caption = (
            f"{ladder.name}. A dot is a trial, and a ring the winner. "
            "A cross at the top diverged, was stopped early, or lies far above."
        )
        writer.figure(f"tuning-{number}", tuning.figure(rows), caption)
    choices = [row for ladder, rows in tuned for row in tuning.choice_rows(rows, ladder)]
    for row in (row for row in choices if row["on the edge"] == "yes"):
        place = f"For {row['method']} on {row['model']}, the best {row['key']} ({row['setting']})"
        writer.page.text(f"{place} lies on the edge of what was tried.", "warning")
    writer.table("tuning", choices, "The winners")


def _choices(writer: Writer, findings: Findings) -> None:
    rows = [
        {"model": model, "method": method, "setting": setting, "chosen by dev": findings.selector.metric_for(method)}
        for model, method, setting in findings.selector.choices
    ]
    writer.table("choices", rows, "The settings that were chosen")


def _labels(writer: Writer, findings: Findings) -> None:
    if not labels.methods_of(findings):
        return
    rungs = [(ladder, rung) for ladder in findings.ladders for rung in ladder.rungs]
    scores = [list(labels.score_rows(findings, *pair)) for pair in rungs]
    writer.page.heading(f"{findings.name}: label models")
    for number, rows in enumerate(scores):
        encoders = dict.fromkeys(row["model"] for row in rows if row["method"] not in ("train_mean", "human"))
        caption = f"On {findings.split}, with {', '.join(encoders) or 'no encoder'}. Only F1 is better when higher."
        if rows:
            writer.figure(f"labels-{number}", labels.figure(rows), f"{caption} The floor is dashed.")
    writer.table("labels", (row for rows in scores for row in rows), "The scores, with intervals")
    differences = gains.with_corrections([row for pair in rungs for row in labels.difference_rows(findings, *pair)])
    writer.table("label_differences", differences, "Each model minus its controls")


def _receipts(writer: Writer, findings: Findings) -> None:
    cells = {cells[0].number: cells[0] for cells in findings.shown[: details.CELLS_SHOWN]}
    for number, receipt in enumerate(each for each in findings.results.receipts if each["cell"] in cells):
        cell = cells[receipt["cell"]]
        if number == 0:
            writer.page.heading(f"{findings.name}: receipts")
            writer.page.text("An annotator is in the minority where their label is not the item's commonest.")
        title = f"Cell {cell.number}{cell.title and f' ({cell.title})'}"
        writer.table(f"receipt-{cell.number}", receipts.fact_rows(receipt), f"{title}: what it was run on")
        rows = receipts.score_rows(receipt, findings.split)
        writer.table(f"sides-{cell.number}", rows, f"{title}: the majority and the minority, on {findings.split}")
    writer.table("cuts", caveats.cut_rows(findings), "What was cut or dropped, summed over annotators")


def _levels(writer: Writer, findings: Findings) -> None:
    rungs = findings.rungs
    found = {metric for rung in rungs for metric in rung.totals.metric.unique()}
    headline = [metric for metric in dict.fromkeys([*shown_in("headline"), *findings.compared]) if metric in found]
    writer.page.heading(f"{findings.name}: each method and annotator")
    writer.table("metrics", (row for each in findings.ladders for row in gains.level_rows(findings, each, headline)))
    writer.figure("annotators", figures.annotators(findings), "Each annotator, up to the first twelve.")
    if len(rungs) == 1:
        return
    writer.page.heading(f"{findings.name}: the main metrics")
    main = [metric for metric in headline if metric in shown_in("table") or metric not in shown_in("headline")]
    writer.figure("parameters", figures.metrics_against(findings, main, flops=False), "Against size.")
    if any(rung.flops(method) > 0 for rung in rungs for method in findings.answering):
        caption = "Against the FLOPs of all annotators' training, with the models that a method starts from."
        writer.figure("flops", figures.metrics_against(findings, main[:2], flops=True), caption)


def _ablations(writer: Writer, findings: Findings) -> None:
    rows, lines = ablations.difference_rows(findings), list(ablations.lines(findings))
    if rows or lines:
        writer.page.heading(f"{findings.name}: ablations")
    for key, rungs in lines:
        writer.figure(f"ablation-{key}", figures.ablation(findings, key, rungs), f"Each {key}, on {findings.split}.")
    writer.table("ablations", rows, "One setting minus another, corrected for their number")


def _cell_row(results: Results, cell: Cell, has_results: bool) -> Record:
    state, reason = ("done", "") if has_results else cell.status()
    state, reason = ("stale", results.stale[cell.number]) if cell.number in results.stale else (state, reason)
    return {
        "cell": cell.number,
        "settings": cell.title,
        "state": state if has_results else f"missing: {state}",
        "reason": reason,
    }
