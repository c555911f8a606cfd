"""What the data support, in plain sentences."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.evaluation.statistics import fits, intervals
from capo_jax.evaluation.statistics.intervals import Interval
from capo_jax.methods.table import METHODS
from capo_jax.report import gains
from capo_jax.report.ladders import Findings, Ladder

ONE_SEED = "This is one seed, so the intervals cover items only"

# What sharper text cannot win.
_CHECKS = {
    "energy_score": "energy score",
    "identification": "identification",
    "nll": "held-out NLL",
    "label_accuracy": "label accuracy",
}


def shown_interval(interval: Interval) -> str:
    return f"{interval.estimate:+.3f} [{interval.low:+.3f}, {interval.high:+.3f}]"


def verdict(findings: Findings, ladder: Ladder) -> str:
    place = f"On {findings.name} ({findings.split}), with {ladder.name}"
    if not (claim := gains.primary_claim(findings, ladder)):
        return f"{place}, the data make no claim: no size has both a method such as capo and one of its controls."
    (method, control), main = claim, findings.main_metric
    title, words, is_matched = METHODS[method].title or method, main.replace("_", " "), bool(METHODS[control].matches)
    rows = _signed(findings, ladder, method)
    of_main, checks = rows[rows.metric == main], rows[rows.metric.isin(_CHECKS.keys() - {main})]

    named = f"{control}, {METHODS[control].title}" if is_matched else control
    if gain := _direction(of_main[of_main.control == control]):
        sentences = [f"{place}, {title}'s {words} is {gain}, compared with {named}."]
    else:
        sentences = [f"{place}, there is no detectable difference in {words} between {title} and {named}."]
    if is_matched:
        for other in of_main.control.unique()[1:]:
            change = _direction(of_main[of_main.control == other]) or "not detectably different"
            sentences.append(f"Compared with {other}, it is {change}.")
            if not METHODS[other].matches:  # Those after it are less fair still.
                break
        if changes := _changes(checks[checks.control == control]):
            sentences.append(f"Against {control}, its {_listed([f'{name} is {change}' for name, change in changes])}.")
    changes = _changes(checks)
    parts = [f"its {_listed([f'{name} is {change}' for name, change in changes])}"] if changes else []
    if same := [name for metric, name in _CHECKS.items() if metric in set(checks.metric) and name not in dict(changes)]:
        parts.append(f"there is no detectable difference in {_listed(same, 'or')}")
    sentences += [f"Against the best of its controls, {'; '.join(parts)}."] if parts else []
    if main == "attribution" and any(point.interval().low > 0 for _, point in ladder.points(main, method, HUMAN)):
        sentences.append("Attribution above the human's own, as here, is exaggeration and not better imitation.")
    return " ".join([*sentences, *_trend(ladder, main, method, control)])


def _signed(findings: Findings, ladder: Ladder, method: str) -> pd.DataFrame:
    """The method's gains. `sign` is 0 unless one is detectable after the correction, and `win` is 1 if it is good."""
    rows = pd.DataFrame(gains.gain_rows(findings, ladder))
    rows[["method", "control"]] = rows.comparison.str.split(" - ", expand=True)
    is_detectable = ((rows.low > 0) | (rows.high < 0)) & (rows.primary | (rows.p_corrected < intervals.ALPHA))
    rows["sign"] = np.sign(rows.estimate) * is_detectable
    rows["win"] = rows.sign.where(rows.metric.map(findings.results.better) != "lower", -rows.sign)
    return rows[rows.method == method]


def _counted(signs: pd.Series, up: str, down: str) -> str:
    """As in "higher at 2 of 3 sizes"."""
    counts = {word: count for word, sign in ((up, 1), (down, -1)) if (count := (signs == sign).sum())}
    return " and ".join(
        f"{word} at {n} of {len(signs)} sizes" if len(signs) > 1 else word for word, n in counts.items()
    )


def _direction(rows: pd.DataFrame) -> str:
    said, first = _counted(rows.sign, "higher", "lower"), Interval(*rows[list(Interval._fields)].iloc[0])
    return f"{said} ({shown_interval(first)})" if said and len(rows) == 1 else said


def _changes(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """At a size, a method is better only if it beats all the controls in `rows`, and worse if any beats it."""
    worst = ((name, rows[rows.metric == metric].groupby("model").win.min()) for metric, name in _CHECKS.items())
    return [(name, change) for name, wins in worst if (change := _counted(wins, "better", "worse"))]


def _listed(parts: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _trend(ladder: Ladder, metric: str, method: str, control: str) -> Iterator[str]:
    rungs, points = zip(*ladder.points(metric, method, control), strict=True)
    trend = fits.trend([rung.parameters for rung in rungs], points)
    alone = sum(point.seeds == 1 for point in points)
    if alone == len(points):
        yield f"{ONE_SEED}, and no trend with size is claimed." if trend else f"{ONE_SEED}."
    elif alone:
        yield f"One seed ran at {alone} of {len(points)} sizes, where the intervals cover items only."
    if not METHODS[control].matches and any(
        cost.interval().low > 0 for _, cost in ladder.points("nll", method, control)
    ):
        claims = "neither a real gain nor a trend" if trend else "no real gain"
        yield (
            "A lower temperature also trades NLL for attribution, and no control ran at equal cost, so this shows "
            f"{claims}. Add {METHODS[method].controls[0]} to the methods."
        )
    elif trend and alone < len(points):
        kind, interval = trend[0], trend[1].interval()
        change = (
            ("grows" if interval.low > 0 else "shrinks") if interval.excludes_zero else "shows no detectable change"
        )
        unit = "for each tenfold growth" if kind == "slope" else "between two sizes, which is no slope"
        subject = f"The difference in {metric.replace('_', ' ')} from {control}"
        yield f"{subject} {change} with size: {shown_interval(interval)} {unit}."
