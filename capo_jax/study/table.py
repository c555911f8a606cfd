"""The table that a run prints."""

import math

import pandas as pd

from capo_jax.console import print_table
from capo_jax.evaluation.evaluator import HUMAN
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.study.methods import LABELLERS
from capo_jax.study.results import Results
from capo_jax.study.workdir import Cell

# Attribution always stands beside the human's own figure and the NLL, which is its cost.
_COLUMNS = {
    "attribution": "attribution",
    HUMAN: "human",
    "nll": "NLL",
    "nll_label": "label",
    "nll_explanation": "expl.",
    "preference_margin": "margin",
    "label_accuracy": "accuracy",
    "rouge_l": "ROUGE-L",
    "parse_rate": "parsed",
    "stop_rate": "stopped",
}
_LABEL_COLUMNS = {
    "micro_f1": "F1",
    "cross_entropy": "cross-entropy",
    "manhattan": "Manhattan",
    "brier": "Brier",
    "lewidi_error": "LeWiDi error",
    "lewidi_soft": "LeWiDi soft",
    "majority_accuracy": "majority right",
    "minority_accuracy": "minority right",
}
_COMPARED = ("attribution", "nll", "preference_margin", "label_accuracy")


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
        print(f"Cell {cell.index}: {cell.title}\n" if cell.title else "")
        if answering := [method for method in settings["methods"] if method not in LABELLERS]:
            _print_answers(totals[totals.method.isin([*answering, HUMAN])], answering)
            _print_comparisons(results, cell, split)
            _print_warnings(totals)
        if labelling := [method for method in settings["methods"] if method in LABELLERS]:
            encoders = set(totals.model[totals.method.isin(labelling)]) - {totals.model.iloc[0]}
            print(end=f"\nLabel models{''.join(f', on {name}' for name in encoders)}\n\n" if answering else "")
            _print_labels(totals, labelling)


def _print_answers(totals: pd.DataFrame, methods: list[str]) -> None:
    values = totals.set_index(["annotator", "method", "metric"]).value
    annotators = [name for name in totals.annotator.unique() if name != EVERYONE]
    shown = {column: title for column, title in _COLUMNS.items() if _applies(column, totals)}
    rows = [
        [annotator, method, *(number(_value(values, annotator, method, column)) for column in shown)]
        for annotator in ([*annotators, EVERYONE] if len(annotators) > 1 else annotators)
        for method in methods
    ]
    print_table(["annotator", "method", *shown.values()], rows, text_columns=2)


def _print_labels(totals: pd.DataFrame, methods: list[str]) -> None:
    values = totals[totals.annotator == EVERYONE].set_index(["method", "metric"]).value
    rows = [[name, *(number(values.get((name, metric), math.nan)) for metric in _LABEL_COLUMNS)] for name in methods]
    print_table(["method", *_LABEL_COLUMNS.values()], rows)
    floor = number(values[HUMAN, "cross_entropy"])
    print(f"\nThe floor of cross-entropy is {floor}. `capo report` gives intervals and the receipt.")


def _applies(column: str, totals: pd.DataFrame) -> bool:
    """Data without explanations has no columns about them."""
    return column not in ("attribution", HUMAN, "nll_explanation", "rouge_l") or "attribution" in set(totals.metric)


def _value(values: pd.Series, annotator: str, method: str, column: str) -> float:
    return values.get((annotator, HUMAN, "attribution") if column == HUMAN else (annotator, method, column), math.nan)


def _print_comparisons(results: Results, cell: Cell, split: str) -> None:
    table = results.comparisons
    own = table[table.cells.map(lambda cells: str(cell.index) in cells.split()).astype(bool) & (table.split == split)]
    own = own[(own.method == "capo") & (own.annotator == EVERYONE)].set_index(["baseline", "metric"])
    baselines = [name for name in ("sft_continued", "sft") if (name, "nll") in own.index]
    metrics = [metric for metric in _COMPARED if all((name, metric) in own.index for name in baselines)]
    rows = [
        [f"capo - {baseline}", *(with_interval(*own.loc[baseline, m][["difference", "low", "high"]]) for m in metrics)]
        for baseline in baselines
    ]
    if rows:
        print("\nPaired differences, with 95% bootstrap intervals over items\n")
        print_table(["", *(_COLUMNS[metric] for metric in metrics)], rows)


def _print_warnings(totals: pd.DataFrame) -> None:
    modelled = totals[~totals.method.isin([HUMAN, "majority"]) & (totals.annotator != EVERYONE)]
    constant = modelled[(modelled.metric == "top_label_share") & (modelled.value == 1)]
    lines = [
        f"Warning: {method} gives one label to everything for {', '.join(own.annotator)}."
        for method, own in constant.groupby("method", sort=False)
    ]
    if "capo_shuffled" in set(totals.method):
        lines.append("capo_shuffled is a sanity check. Beating it is no evidence of a gain.")
    if lines:
        print("", *lines, sep="\n")
