"""The small tables that a run prints. The report and results.csv have the rest."""

import math
from collections.abc import Sequence

import pandas as pd

from capo_jax.console import compact, print_table
from capo_jax.evaluation.item_scores import EVERYONE, HUMAN
from capo_jax.evaluation.metrics.table import heading, shown_in
from capo_jax.methods.table import METHODS
from capo_jax.report import gains, verdicts
from capo_jax.report.ladders import Findings, Ladder, Rung
from capo_jax.storage import Record
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import Results


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def print_results(results: Results, cell: Cell) -> None:
    """One cell's methods, over all annotators. On test, if that was scored."""
    settings, split = cell.settings, max(cell.settings["eval.splits"])
    if (totals := results.totals_of([cell], split)).empty:
        return
    values = totals[totals.annotator == EVERYONE].set_index(["method", "metric"]).value
    print(f"\n{totals.model.iloc[0]} on {settings['data.source']}, {split} split")
    print(f"Cell {cell.number}: {cell.title}\n" if cell.title else "")
    if answering := [method for method in settings["methods"] if METHODS[method].answers]:
        human = [HUMAN] * ((HUMAN, "attribution") in values)  # Attribution never stands without the human's own.
        _print_methods(values, answering + human, [*shown_in("table"), *settings["eval.metrics"]])
        _print_notes(totals, next((own for own in results.receipts if own["cell"] == cell.number), {}))
    if labelling := [method for method in settings["methods"] if method not in answering]:
        encoders = set(totals.model[totals.method.isin(labelling)]) - {totals.model.iloc[0]}
        print(end=f"\nLabel models{''.join(f', on {name}' for name in encoders)}\n\n" if answering else "")
        _print_methods(values, labelling, shown_in("label_table"))
        print(f"\nThe floor of cross-entropy is {number(values[HUMAN, 'cross_entropy'])}.")


def _print_methods(values: pd.Series, methods: list[str], metrics: Sequence[str]) -> None:
    shown = [metric for metric in dict.fromkeys(metrics) if any((method, metric) in values for method in methods)]
    rows = [[method, *(number(values.get((method, metric), math.nan)) for metric in shown)] for method in methods]
    print_table(["method", *map(heading, shown)], rows)


def _print_notes(totals: pd.DataFrame, receipt: Record) -> None:
    methods = [METHODS[name] for name in totals.method.unique() if name != HUMAN]
    shares = totals.query("metric == 'top_label_share' and annotator != @EVERYONE").groupby("method").value
    stuck = [
        f"{(own == 1).sum():,} of {len(own):,} under {name}"
        for name, own in shares
        if name != HUMAN and METHODS[name].explains and (own == 1).any()
    ]
    lines = [f"Warning: Some annotators' models give one label to everything: {', '.join(stuck)}."] if stuck else []
    people = totals.query("metric == 'nll' and annotator != @EVERYONE").groupby("method", sort=False).size()
    if people.nunique() > 1:
        served = "; ".join(f"{count:,} for {', '.join(own.index)}" for count, own in people.groupby(people))
        lines.append(f"Warning: Rows over different numbers of annotators do not compare: {served}.")
    lines += [f"Warning: {text}" for text in receipt.get("warnings", [])]
    for lack, own in receipt.get("annotators", {}).get("skipped", {}).items():
        count = len(own["names"])
        lines.append(f"{', '.join(own['by'])} skipped {count:,} annotator(s) with {lack}. receipt.json names them.")
    if lines := lines + [method.caveat for method in methods if method.caveat]:
        print("", *lines, sep="\n")


def print_ladder(findings: Findings, ladder: Ladder) -> None:
    """A row for each size: the first method that has controls, and how it differs from them."""
    claims, with_nll = gains.ran(findings, ladder), [m for m in findings.answering if ladder.points("nll", m)]
    if not with_nll:
        return
    method = claims[0][0] if claims else with_nll[-1]
    controls = verdicts.leading(findings, [pair for pair in claims if pair[0] == method])
    metrics = [name for name in dict.fromkeys(["nll", findings.main_metric]) if ladder.points(name, method)]

    def entries(rung: Rung, metric: str) -> list[str]:
        level = number(rung.interval(metric, method).estimate)
        if metric not in controls:
            return [level]
        point = next((found for own, found in ladder.points(metric, method, controls[metric]) if own is rung), None)
        return [level, verdicts.shown_interval(point.interval()) if point else "-"]

    header = [text for m in metrics for text in (heading(m), *([f"minus {controls[m]}"] if m in controls else []))]
    print(f"\n{method} on {findings.name} ({findings.split}), with {ladder.name}\n")
    rows = [[compact(rung.parameters), *(x for m in metrics for x in entries(rung, m))] for rung in ladder.rungs]
    print_table(["size", *header], rows)
    if "attribution" in metrics:
        human = ladder.rungs[0].interval("attribution", HUMAN).estimate
        print(f"\nThe annotators' own attribution is {number(human)}.")
