"""The tables behind the verdict: each method minus its controls, the trends with size, and the methods' own levels."""

from collections.abc import Iterator, Sequence

import numpy as np

from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.evaluation.statistics import fits, intervals
from capo_jax.evaluation.statistics.intervals import Resampled
from capo_jax.report import comparisons
from capo_jax.report.ladders import Findings, Ladder, Rung
from capo_jax.storage import Record


def ran(findings: Findings, ladder: Ladder) -> list[tuple[str, str]]:
    """Each method with each of its controls that ran beside it, the fairest first."""
    metrics = ("nll", findings.main_metric)
    return [claim for claim in findings.claims if any(ladder.points(metric, *claim) for metric in metrics)]


def primary(findings: Findings, ladder: Ladder) -> tuple[tuple[str, str] | None, str]:
    """The pair and the metric."""
    return comparisons.primary(ran(findings, ladder)), "nll"


def place(ladder: Ladder, rung: Rung) -> Record:
    return {"ladder": ladder.name, "model": rung.model, "parameters": rung.parameters}


def columns(found: Resampled) -> Record:
    return {name: np.asarray(value).item() for name, value in found.summary().items()}


def with_corrections(rows: list[Record]) -> list[Record]:
    found = intervals.corrected([row["p_value"] for row in rows], [row.get("primary", False) for row in rows])
    return [row | {"p_corrected": p} for row, p in zip(rows, found.tolist(), strict=True)]


def gain_rows(findings: Findings, ladder: Ladder) -> list[Record]:
    first = primary(findings, ladder)
    rows = [
        place(ladder, rung)
        | {"comparison": " - ".join(claim), "metric": metric, "primary": (claim, metric) == first, **columns(point)}
        | {"fault": rung.faults.of(*claim)}
        for claim in findings.claims
        for metric in findings.compared
        for rung, point in ladder.points(metric, *claim)
    ]
    return with_corrections(rows)


def fit_rows(findings: Findings, ladder: Ladder) -> list[Record]:
    rows, first = [], primary(findings, ladder)
    for method, baseline in [*findings.claims, *((method, None) for method in findings.answering)]:
        for metric in findings.compared:
            found = ladder.points(metric, method, baseline)
            found = [(rung, point) for rung, point in found if not (baseline and rung.faults.of(method, baseline))]
            sizes, points = [rung.parameters for rung, _ in found], [point for _, point in found]
            fitted = dict(filter(None, [fits.trend(sizes, points)]))
            about: Record = {
                "ladder": ladder.name,
                "of": f"{method} - {baseline}" if baseline else method,
                "metric": metric,
            }
            about |= {"primary": ((method, baseline), metric) == first, "sizes": len(sizes)}
            rows += [about | {"fit": kind} | columns(each) for kind, each in fitted.items()]
    unknown = ("seed_sd", "low_people", "high_people")
    return with_corrections([{name: row[name] for name in row if name not in unknown} for row in rows])


def level_rows(findings: Findings, ladder: Ladder, shown: Sequence[str]) -> Iterator[Record]:
    for rung in ladder.rungs:
        for method in [*findings.answering, HUMAN]:
            yield (
                place(ladder, rung)
                | {"method": method}
                | {name: rung.interval(name, method).estimate for name in shown}
            )


def temperature_rows(findings: Findings, ladder: Ladder) -> Iterator[Record]:
    for rung in ladder.rungs:
        for method in findings.answering:
            for temperature, nll, (attribution, low, high) in rung.curve(method):
                figures = {"temperature": temperature, "nll": nll, "attribution": attribution, "low": low, "high": high}
                yield place(ladder, rung) | {"method": method} | figures
