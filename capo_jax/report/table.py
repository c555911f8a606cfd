"""The table that a run prints."""

import math
from collections.abc import Sequence

import pandas as pd

from capo_jax.console import print_table
from capo_jax.data import crowds
from capo_jax.evaluation.item_scores import EVERYONE, HUMAN
from capo_jax.evaluation.metrics.table import heading, shown_in
from capo_jax.methods.decoder.examples import CUTS
from capo_jax.methods.table import METHODS, claims, headline_pairs
from capo_jax.report import crowd
from capo_jax.report.comparisons import compare, main_metric, primary
from capo_jax.report.faults import Faults
from capo_jax.storage import Record
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.results import Results

_INTERVALS_A_LINE = 4
_MATCHES_SHOWN = 8


def number(value: float, sign: str = "") -> str:
    return "-" if math.isnan(value) else f"{value:{sign}.3f}"


def with_interval(estimate: float, low: float, high: float) -> str:
    return f"{number(estimate, '+')} [{number(low, '+')}, {number(high, '+')}]"


def print_results(results: Results, cell: Cell) -> None:
    settings = cell.settings
    for split in settings["eval.splits"]:
        totals = results.totals_of([cell], split)
        if totals.empty:
            continue
        print(f"\n{totals.model.iloc[0]} on {settings['data.source']}, {split} split")
        print(f"Cell {cell.number}: {cell.title}\n" if cell.title else "")
        if answering := [method for method in settings["methods"] if METHODS[method].answers]:
            receipt = next((own for own in results.receipts if own["cell"] == cell.number), {})
            is_crowd = bool(receipt) and len(receipt["annotators"]["targets"]) > crowds.CROWD
            shown = totals[totals.annotator == EVERYONE] if is_crowd else totals
            _print_answers(shown[shown.method.isin([*answering, HUMAN])], answering, settings["eval.metrics"])
            _print_comparisons(results, cell, split)
            if is_crowd:
                _print_crowd(results.scores_of([cell], split), receipt, answering)
            _print_warnings(shown, receipt)
        if labelling := [method for method in settings["methods"] if method not in answering]:
            encoders = set(totals.model[totals.method.isin(labelling)]) - {totals.model.iloc[0]}
            print(end=f"\nLabel models{''.join(f', on {name}' for name in encoders)}\n\n" if answering else "")
            _print_labels(totals, labelling)


def _print_answers(totals: pd.DataFrame, methods: list[str], extra: Sequence[str]) -> None:
    values, found = totals.set_index(["annotator", "method", "metric"]).value, set(totals.metric)
    annotators = [name for name in totals.annotator.unique() if name != EVERYONE]
    shown = [("", metric) for metric in dict.fromkeys([*shown_in("table"), *extra]) if metric in found]
    if "attribution" in found:  # It never stands without the human's own figure.
        shown.insert(1, (HUMAN, "attribution"))
    rows = [
        [name, method, *(number(values.get((name, of or method, metric), math.nan)) for of, metric in shown)]
        for name in (annotators if len(annotators) == 1 else [*annotators, EVERYONE])
        for method in methods
    ]
    print_table(["annotator", "method", *(of or heading(metric) for of, metric in shown)], rows, text_columns=2)


def _print_labels(totals: pd.DataFrame, methods: list[str]) -> None:
    values, shown = totals[totals.annotator == EVERYONE].set_index(["method", "metric"]).value, shown_in("labels")
    rows = [[name, *(number(values.get((name, metric), math.nan)) for metric in shown)] for name in methods]
    print_table(["method", *map(heading, shown)], rows)
    floor = number(values[HUMAN, "cross_entropy"])
    print(f"\nThe floor of cross-entropy is {floor}. `capo report` gives intervals and the receipt.")


def _print_comparisons(results: Results, cell: Cell, split: str) -> None:
    table = compare(results, [[cell]])
    own = table[(table.split == split) & (table.annotator == EVERYONE)].set_index(["method", "baseline", "metric"])
    pairs = [pair for pair in claims(cell.settings["methods"]) if (*pair, "nll") in own.index]
    shown = dict.fromkeys(["nll", *shown_in("differences"), *cell.settings["eval.metrics"]])
    metrics = [metric for metric in shown if all((*pair, metric) in own.index for pair in pairs)]
    if not pairs:
        return
    faults = Faults.find(results.totals_of([cell], split), results.receipts)

    def entry(pair: tuple[str, str], metric: str) -> str:
        if faults.leave_nothing(*pair, metric):
            return "-"
        return with_interval(*own.loc[*pair, metric][["difference", "low", "high"]])

    print(f"\nPaired differences of seed {cell.settings['seed']} alone, with 95% bootstrap intervals over items.")
    if split != "test":
        print("They are no verdict, since settings are chosen and baselines are matched on dev.")
    elif first := primary(pairs):
        print(f"The primary one is the NLL of {' - '.join(first)}. comparisons.csv pools seeds, and corrects the rest.")
    for start in range(0, len(metrics), _INTERVALS_A_LINE):
        part = metrics[start : start + _INTERVALS_A_LINE]
        rows = [[" - ".join(pair), *(entry(pair, metric) for metric in part)] for pair in pairs]
        print()
        print_table(["", *map(heading, part)], rows)
    for pair in pairs:
        if fault := faults.of(*pair):
            print(f"Warning: {pair[1]} is not counted as beaten, since {fault}.")


def _print_crowd(scores: pd.DataFrame, receipt: Record, methods: list[str]) -> None:
    metrics = list(dict.fromkeys([main_metric(scores.dropna(axis=1, how="all").columns), "nll"]))
    bands = crowd.band_rows(scores.assign(seed=0), crowd.items_labelled(receipt), headline_pairs(methods), metrics)
    rows: dict[tuple, dict[str, str]] = {}
    for row in bands:
        place = row["comparison"], row["items labelled"], row["annotators"]
        rows.setdefault(place, {})[row["metric"]] = with_interval(row["estimate"], row["low"], row["high"])
    print(f"\nThere are {len(receipt['annotators']['targets']):,} annotators. results.csv has each one's figures.")
    if rows:
        print("By how many training items they labelled, of those with held-out items whom both methods serve:\n")
        cells = [[*place, *(rows[place].get(m, "-") for m in metrics)] for place in sorted(rows, key=lambda p: p[0])]
        print_table(["", "items", "annotators", *map(heading, metrics)], cells)
    for place, counts in receipt.get("cuts", {}).items():
        print(f"Warning: {place}: {', and '.join(f'{count:,} {CUTS[name]}' for name, count in counts.items())}.")


def _print_warnings(totals: pd.DataFrame, receipt: Record) -> None:
    methods = [METHODS[name] for name in totals.method.unique() if name != HUMAN]
    modelled = totals[
        totals.method.isin([method.name for method in methods if method.explains]) & (totals.annotator != EVERYONE)
    ]
    constant = modelled[(modelled.metric == "top_label_share") & (modelled.value == 1)]
    lines = [
        f"Warning: {method} gives one label to everything for {', '.join(own.annotator)}."
        for method, own in constant.groupby("method", sort=False)
    ]
    lines += [f"Warning: {text}" for text in receipt.get("warnings", [])]
    for lack, own in receipt.get("annotators", {}).get("skipped", {}).items():
        count = len(own["names"])
        lines.append(f"{', '.join(own['by'])} skipped {count:,} annotator(s) with {lack}. receipt.json names them.")
    for method, about in receipt.get("methods", {}).items():
        for annotator, figures in list(about.get("matched", {}).items())[:_MATCHES_SHOWN]:
            said = ", ".join(
                f"{name.replace('_', ' ').replace('nll', 'NLL')} {number(x)}" for name, x in figures.items()
            )
            lines.append(f"{method} for {annotator}: {said}")
    if lines := lines + [method.caveat for method in methods if method.caveat]:
        print("", *lines, sep="\n")
