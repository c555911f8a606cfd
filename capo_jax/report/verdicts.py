"""What the data support, in plain sentences."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.evaluation.statistics import fits, intervals
from capo_jax.evaluation.statistics.intervals import Interval
from capo_jax.methods.table import METHODS
from capo_jax.report import caveats, comparisons, gains
from capo_jax.report.ladders import Findings, Ladder

ONE_SEED = "This is one seed, so the intervals cover items only"

_WORDS = {"nll": "held-out NLL"}
_CHECKS = ("energy_score", "author_log_loss", "identification", "label_accuracy")  # What sharper text cannot win.
# The smallest difference that matters. A null result that could have missed one is inconclusive.
_MATTERS = {"nll": 0.01, "energy_score": 0.005}
_MATTERS_OTHERWISE = 0.03


def shown_interval(interval: Interval) -> str:
    bounds = "" if np.isnan(interval.low) else f" [{interval.low:+.3f}, {interval.high:+.3f}]"
    return f"{interval.estimate:+.3f}{bounds}"


def is_underpowered(metric: str, detectable: float) -> bool:
    return not detectable <= _MATTERS.get(metric, _MATTERS_OTHERWISE)


def none_yet(findings: Findings, ladder: Ladder) -> str:
    cells = [cell for own in findings.groups for cell in own]
    untested = [cell.number for cell in cells if "test" not in cell.settings["eval.splits"]]
    cause = "only dev was scored"
    if len(untested) < len(cells):
        cause = f"{caveats.named_cells(untested).lower()} scored only dev"
    return (
        f"On {findings.name}, with {ladder.name}, there is no verdict yet: {cause}, "
        "on which settings are chosen and baselines are matched. Add test to eval.splits."
    )


def paragraphs(findings: Findings, ladder: Ladder, is_brief: bool = False) -> list[str]:
    """One for each method. A brief one leaves out checks and trends, but nothing that qualifies a claim."""
    place = f"On {findings.name} ({findings.split}), with {ladder.name}"
    if not (ran := gains.ran(findings, ladder)):
        return [f"{place}, the data make no claim: no size has both a method such as capo and one of its controls."]
    if findings.split != "test":
        return [none_yet(findings, ladder)]
    methods = dict.fromkeys(method for method, _ in ran)
    said = [_of_method(findings, ladder, [pair for pair in ran if pair[0] == method], is_brief) for method in methods]
    return [f"{place}, {paragraph}" for paragraph in said]


def leading(findings: Findings, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """By metric, the control that a verdict leads with. `pairs` has one method with its controls, the fairest first."""
    found = {"nll": first[1]} if (first := comparisons.primary(pairs)) else {}
    if pairs:
        found.setdefault(findings.main_metric, pairs[0][1])
    return found


def _of_method(findings: Findings, ladder: Ladder, pairs: Sequence[tuple[str, str]], is_brief: bool) -> str:
    (method, fairest), main, controls = pairs[0], findings.main_metric, leading(findings, pairs)
    rows, unmatched = _signed(findings, ladder, method), [own for _, own in pairs if not METHODS[own].matches]
    judged = [
        _judged(rows[(rows.metric == metric) & (rows.control == control)], metric, method, control)
        for metric, control in controls.items()
        if metric == "nll" or any(rung.estimate(metric, method) for rung in ladder.rungs)
    ]
    sentences = judged[:1]
    for rival in (name for name in unmatched[1:] if name != "sft"):  # The first has gone on from SFT.
        if len(own := rows[(rows.metric == "nll") & (rows.control == rival) & rows.counts]):
            sentences.append(_compared(own, rival, "nll"))
    sentences += [f"By the paper's own measure, {each}" for each in judged[1:]]
    sentences += _faults(ladder, pairs)
    sentences += () if is_brief else _others(rows[rows.counts], main, fairest)
    if main == "attribution" and any(point.interval().low > 0 for _, point in ladder.points(main, method, HUMAN)):
        sentences.append("Attribution above the human's own, as here, is exaggeration and not better imitation.")
    return " ".join([*sentences, *_trends(ladder, method, controls, is_brief)])


def _signed(findings: Findings, ladder: Ladder, method: str) -> pd.DataFrame:
    """The method's gains. `sign` is 0 unless one is detectable after the correction, and `win` is 1 if it is good.

    A difference `is_general` if it holds over annotators too, and a null `is_open` if it is underpowered. Where either
    side has a fault, only a loss `counts`.
    """
    rows = pd.DataFrame(gains.gain_rows(findings, ladder))
    rows[["method", "control"]] = rows.comparison.str.split(" - ", expand=True)
    is_detectable = ((rows.low > 0) | (rows.high < 0)) & (rows.primary | (rows.p_corrected < intervals.ALPHA))
    rows["sign"] = np.sign(rows.estimate) * is_detectable
    rows["win"] = rows.sign.where(rows.metric.map(findings.results.better) != "lower", -rows.sign)
    rows["is_general"] = (rows.sign * rows.low_people > 0) & (rows.sign * rows.high_people > 0)
    rows["is_open"] = (rows.sign == 0) & np.array(list(map(is_underpowered, rows.metric, rows.detectable)))
    rows["counts"] = (rows.fault == "") | (rows.win < 0)
    return rows[rows.method == method]


def _words(metric: str) -> str:
    return _WORDS.get(metric, metric.replace("_", " "))


def _judged(rows: pd.DataFrame, metric: str, method: str, control: str) -> str:
    """One comparison, with a row for each size."""
    title, words, rows = METHODS[method].title or method, _words(metric), rows[rows.counts]
    named = f"{control}, {METHODS[control].title}" if METHODS[control].matches else control
    if rows.empty:
        return f"{title} cannot be compared with {control} in {words}."
    if change := _direction(rows):
        rest = f" At {rows.is_open.sum()} of the sizes it is {_inconclusive(rows)}." if rows.is_open.any() else ""
        return f"{title}'s {words} is {change}, compared with {named}. {_for_whom(rows[rows.sign != 0])}{rest}"
    if rows.is_open.any():
        return (
            f"the difference in {words} between {title} and {named}{',' * (named != control)} is {_inconclusive(rows)}."
        )
    power = f"A difference of {rows.detectable.max():.3f} would probably have shown."
    return f"there is no detectable difference in {words} between {title} and {named}. {power}"


def _inconclusive(rows: pd.DataFrame) -> str:
    missed = rows.detectable[rows.is_open].max(skipna=False)
    cause = "one item gives no interval" if np.isnan(missed) else f"a difference up to {missed:.3f} could be missed"
    return f"inconclusive: {cause}"


def _for_whom(rows: pd.DataFrame) -> str:
    if rows.is_general.all():
        return "That holds for people in general, as far as these annotators stand for them."
    if rows.is_general.any():
        return f"That holds for people in general at {rows.is_general.sum()} of those, and otherwise for these people."
    return "That holds for these people, and is not shown for people in general."


def _faults(ladder: Ladder, pairs: Sequence[tuple[str, str]]) -> Iterator[str]:
    found: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
    for rung in ladder.rungs:
        for pair in (pair for pair in pairs if rung.faults.of(*pair)):
            models, controls = found.setdefault(rung.faults.of(*pair), ({}, {}))
            models[rung.model] = controls[pair[1]] = None
    for fault, (models, controls) in found.items():
        verb = "are" if len(controls) > 1 else "is"
        yield f"With {_listed([*models])}, {fault}, so {_listed([*controls])} {verb} not counted as beaten."


def _others(rows: pd.DataFrame, main: str, fairest: str) -> Iterator[str]:
    """The paper's measure against the less fair controls, and then the checks."""
    of_main, checks = rows[rows.metric == main], rows[rows.metric.isin(set(_CHECKS) - {main})]
    if METHODS[fairest].matches:
        for other in of_main.control[of_main.control != fairest].unique() if main != "nll" else ():
            yield _compared(of_main[of_main.control == other], other, main)
            if not METHODS[other].matches:  # Those after it are less fair still.
                break
        if changes := _changes(checks[checks.control == fairest]):
            yield f"Against {fairest}, its {_listed(list(changes.values()))}."
    changes = _changes(checks)
    parts = [f"its {_listed(list(changes.values()))}"] if changes else []
    nulls = checks[~checks.metric.isin(changes.keys())].groupby("metric", sort=False).is_open.any()
    if same := [_words(metric) for metric, is_open in nulls.items() if not is_open]:
        parts.append(f"there is no detectable difference in {_listed(same, 'or')}")
    if unknown := [_words(metric) for metric, is_open in nulls.items() if is_open]:
        parts.append(f"the data are inconclusive on {_listed(unknown)}")
    if parts:
        yield f"Against the best of its controls, {'; '.join(parts)}."


def _compared(rows: pd.DataFrame, control: str, metric: str) -> str:
    change = _direction(rows) or ("inconclusive" if rows.is_open.any() else "not detectably different")
    return f"Compared with {control}, its {_words(metric)} is {change}."


def _counted(signs: pd.Series, up: str, down: str) -> str:
    """As in "higher at 2 of 3 sizes"."""
    counts = {word: count for word, sign in ((up, 1), (down, -1)) if (count := (signs == sign).sum())}
    return " and ".join(
        f"{word} at {n} of {len(signs)} sizes" if len(signs) > 1 else word for word, n in counts.items()
    )


def _direction(rows: pd.DataFrame) -> str:
    """A higher attribution need not be a better one."""
    is_neutral = rows.metric.iloc[0] == "attribution"
    said = _counted(rows.sign, "higher", "lower") if is_neutral else _counted(rows.win, "better", "worse")
    first = Interval(*rows[list(Interval._fields)].iloc[0])
    return f"{said} ({shown_interval(first)})" if said and len(rows) == 1 else said


def _changes(rows: pd.DataFrame) -> dict[str, str]:
    """At a size, a method is better only if it beats all the controls in `rows`, and worse if any beats it."""
    worst = {metric: rows[rows.metric == metric].groupby("model").win.min() for metric in _CHECKS}
    changes = {metric: _counted(wins, "better", "worse") for metric, wins in worst.items()}
    return {metric: f"{_words(metric)} is {change}" for metric, change in changes.items() if change}


def _listed(parts: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _trends(ladder: Ladder, method: str, controls: dict[str, str], is_brief: bool) -> Iterator[str]:
    """`controls` is by metric."""
    sound = {
        metric: [each for each in ladder.points(metric, method, control) if not each[0].faults.of(method, control)]
        for metric, control in controls.items()
    }
    seeds = [point.seeds for _, point in max(sound.values(), key=len)]
    if seeds and max(seeds) == 1:
        yield f"{ONE_SEED}, and no trend with size is claimed." if len(seeds) > 1 else f"{ONE_SEED}."
    elif 1 in seeds:
        yield f"One seed ran at {seeds.count(1)} of {len(seeds)} sizes, where the intervals cover items only."
    for metric, found in sound.items():
        control, points = controls[metric], [point for _, point in found]
        trend = fits.trend([rung.parameters for rung, _ in found], points)
        has_cost = any(cost.interval().low > 0 for _, cost in ladder.points("nll", method, control))
        if found and metric != "nll" and has_cost and not METHODS[control].matches:
            claims = "neither a real gain nor a trend" if trend else "no real gain"
            yield (
                "A lower temperature also trades NLL for attribution, and no control ran at equal cost, so this shows "
                f"{claims}. Add {METHODS[method].controls[0]} to the methods."
            )
        elif trend and not is_brief and any(point.seeds > 1 for point in points):
            kind, interval = trend[0], trend[1].interval()
            up, down = ("rises", "falls") if metric == "nll" else ("grows", "shrinks")  # A gain in NLL is below 0.
            change = up if interval.low > 0 else down if interval.high < 0 else "shows no detectable change"
            is_open = not interval.excludes_zero and is_underpowered(metric, trend[1].detectable())
            unit = "for each tenfold growth" if kind == "slope" else "between two sizes, which is no slope"
            subject = f"The difference in {_words(metric)} from {control}"
            figure = f"{shown_interval(interval)} {unit}"
            yield f"{subject} {change} with size: {figure}." + " That is inconclusive." * is_open
