"""What W&B is told of a finished cell, and of a whole sweep."""

import dataclasses
import hashlib
from collections.abc import Collection, Sequence

from etils import epath

from capo_jax import storage
from capo_jax.evaluation.item_scores import EVERYONE, HUMAN
from capo_jax.methods.table import METHODS, claims
from capo_jax.report.comparisons import compare, primary
from capo_jax.settings.config import Settings
from capo_jax.storage import Record
from capo_jax.training import tracking
from capo_jax.training.tracking import Tracker
from capo_jax.workdir import views
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results


def names(settings: Settings, sweep_name: str) -> dict[str, str | None]:
    group = settings["wandb.group"] or sweep_name
    return {"project": settings["wandb.project"], "entity": settings["wandb.entity"] or None, "group": group}


def summary(cell: Cell, record: Record, scores: Record, unshown: Collection[str] = ()) -> Record:
    """First what a sweep's table and parallel-coordinates chart need, under keys that all cells share."""
    totals = {
        "/".join(row[key] for key in ("split", "method", "annotator", "metric")): row["value"]
        for row in scores["totals"]
        if row["annotator"] not in unshown
    }
    cost = {key: record[key] for key in ("flops", "tokens", "seconds")}
    return _gain(cell, record, scores, totals) | cost | {"device": record["devices"]["kind"]} | totals


def _gain(cell: Cell, record: Record, scores: Record, totals: Record) -> Record:
    """The primary comparison. On dev, if it can be, since such charts are used to choose settings."""
    ran, splits = cell.settings["methods"], cell.settings["eval.splits"]
    pairs = claims(ran) + [(name, other) for name in ran for other in METHODS[name].claims if other in ran]
    if not (first := primary(pairs)):
        return {}
    (method, control), split = first, "dev" if "dev" in splits else splits[0]
    fairest = next(other for name, other in pairs if name == method)
    alone = Workdir(cell.root, "").having([dataclasses.replace(cell, fingerprints={})])
    items = [row for row in scores["items"] if row["method"] in (*first, fairest) and row["split"] == split]
    results = Results.of(views.View(alone, {cell.id: views.rows_of(record, scores | {"items": items})}))
    table = compare(results)
    table = table[(table.method == method) & (table.split == split) & (table.annotator == EVERYONE)]
    own = table[table.baseline == control].set_index("metric")
    metrics = [name for name in ("nll", METHODS[method].metric, "attribution", "label_accuracy") if name in own.index]
    if not metrics:
        return {}
    main, better = own.loc[metrics[0]], results.better(metrics[0])
    found: Record = {"gain": float(main.difference), "gain_low": float(main.low), "gain_high": float(main.high)}
    found |= {"gain_of": f"{method} - {control}, {metrics[0]} on {split}; {better} is better"}
    for difference in table.difference[(table.baseline == fairest) & (table.metric == "attribution")]:
        found["attribution_gain"] = float(difference)
    levels = {name: f"{split}/{method}/{EVERYONE}/{name}" for name in (metrics[0], "attribution")}
    levels["human_attribution"] = f"{split}/{HUMAN}/{EVERYONE}/attribution"
    return found | {name: totals[key] for name, key in levels.items() if key in totals}


def log_sweep(planned: Workdir, results: Results, figures: Sequence[epath.Path] = ()) -> None:
    """One more run in the group, with the comparisons and `figures`. The same ones are sent once."""
    root, settings = planned.root, planned.cells[0].settings
    if settings["wandb.mode"] == "disabled":
        return
    key = storage.digest(
        [hashlib.sha256(storage.read_bytes(root / views.TOTALS)).hexdigest(), [path.name for path in figures]]
    )
    if not tracking.was_sent(root, key):
        table, own = compare(results), names(settings, planned.name)
        tracker = Tracker(root, settings["wandb.mode"], {}, name=f"{planned.name} report", job_type="report", **own)
        tracker.report(key, table[table.annotator == EVERYONE], figures)
        tracker.close()
