"""Times the tables of a sweep of 200 cells, each of which has the scores of one cell of the committed study.

python -m tests.study.store.timing
"""

import json
import pathlib
import tempfile
import time

from capo_jax import axis, grid, storage
from capo_jax.sweeps import publishing
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results

STUDY = pathlib.Path(__file__).parents[3] / "results/scale_puns"


def rows(frame):
    records = json.loads(frame[frame.cell == 0].drop(columns="cell").to_json(orient="records"))
    return [{name: value for name, value in row.items() if value is not None} for row in records]


def finish(cell, scores):
    storage.write_json(cell.folder / "scores.json", scores)
    parameters = dict.fromkeys(["total", "non_embedding", "trainable"], 1)
    record = {"settings": cell.settings, "parameters": parameters, "model": {"family": "any"}, "models": {}}
    cell.finish(record | {"scores": [f"cells/{cell.id}/scores.json"]})


def timed(name, action):
    start = time.perf_counter()
    action()
    print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)


def main(folder):
    study = Results.read(Workdir.open(STUDY))
    totals = rows(study.totals[["cell", "method", "annotator", "split", "metric", "value"]])
    scores = {"items": rows(study.scores), "totals": totals, "matrices": []}
    cells = grid(axis("capo.beta", [(n + 1) / 100 for n in range(40)]), axis("seed", range(5)))
    planned = Workdir.plan(folder, "timing", [study.workdir.cells[0].settings | cell for cell in cells])
    planned.save()
    for cell in planned.cells:
        finish(cell, scores)
    print(f"Each cell has {len(totals):,} results and the scores of {len(scores['items']):,} answers.")
    timed("All tables", lambda: publishing.publish(planned))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
