"""Why a baseline cannot count as beaten: answers that do not parse, or a cost that it failed to match."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Self

import numpy as np
import pandas as pd

from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics.table import METRICS
from capo_jax.methods.table import METHODS
from capo_jax.storage import Record

_MOSTLY = 0.5
_SHORTFALL = 0.005  # Nats a token, over annotators. A match that succeeds is within 0.001.


@dataclasses.dataclass(frozen=True)
class Faults:
    """Each maps a method to a clause that says what is wrong with it."""

    unparsed: Mapping[str, str]
    unmatched: Mapping[str, str]

    @classmethod
    def find(cls, totals: pd.DataFrame, receipts: Iterable[Record]) -> Self:
        """`totals` are one split's rows of results.csv. A fault in one seed spoils the mean of the seeds."""
        rates = totals[(totals.metric == "parse_rate") & (totals.annotator == EVERYONE)]
        unparsed = {name: f"most answers of {name} do not parse" for name in rates.method[rates.value < _MOSTLY]}
        cells, read = set(totals.cell), set(zip(totals.cell, totals.method, strict=True))
        unmatched = {
            name: f"{name} did not reach the dev NLL of {METHODS[name].matches}"
            for receipt in receipts
            if receipt["cell"] in cells
            for name, about in receipt.get("methods", {}).items()
            if (receipt["cell"], name) in read and _falls_short(about.get("matched", {}).values(), name)
        }
        return cls(unparsed, unmatched)

    def of(self, method: str, baseline: str) -> str:
        """Why `method` cannot be said to beat `baseline`, or to equal it. Empty if it can."""
        return self.unparsed.get(baseline) or self.unparsed.get(method) or self.unmatched.get(baseline, "")

    def leave_nothing(self, method: str, baseline: str, metric: str) -> bool:
        """Whether the metric reads answers that neither side has, so that its difference is 0 for no reason."""
        reads_likelihoods = metric in METRICS and {"likelihood", "pairs"} & set(METRICS[metric].needs.split())
        return {method, baseline} <= self.unparsed.keys() and not reads_likelihoods


def _falls_short(matched: Collection[Record], name: str) -> bool:
    """A baseline whose NLL is the higher does not: its target then has no cost to match."""
    if not matched or not METHODS[name].matches:
        return False
    target = f"dev_nll_of_{METHODS[name].matches}"
    gaps = [max(own[target] - own["dev_nll"], 0) for own in matched if target in own]
    return len(gaps) < _MOSTLY * len(matched) or bool(np.mean(gaps) > _SHORTFALL)
