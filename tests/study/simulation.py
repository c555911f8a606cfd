"""Finished sweeps whose scores are simulated, so that the right report is known."""

import numpy as np

from capo_jax import axis, storage
from capo_jax.report.ladders import Findings
from capo_jax.sweeps.publishing import publish
from capo_jax.workdir.folder import Workdir

HOSTILE = "=1+1 <script>document.title='run'</script> $(x) $\\frac$ 50% & _"
METHODS = ("sft", "sft_continued", "capo")
MATCHED = (*METHODS, "sft_matched")
LEVELS = {"attribution": 0.5, "nll": 1.0, "energy_score": 0.6, "parse_rate": 0.9}


def simulate(folder, cells, gain=None, annotator="A", shifts=None, record=lambda _: {}, selection="", levels=LEVELS):
    """Of models named "family/size". `gain(settings, split)` is what CAPO adds to attribution.

    Or `shifts(settings, split)` has what is added, by method and metric. `record(settings)` is more of cell.json.
    """
    shifts = shifts or (lambda *place: {("capo", "attribution"): gain(*place)})
    planned = [{"methods": METHODS, "eval.splits": ("dev", "test"), **cell} for cell in cells]
    workdir = Workdir.plan(folder, "simulated", planned)
    workdir.save()
    for cell in workdir.cells:
        rng, (family, size) = np.random.default_rng(cell.number), cell.settings["model.name"].split("/")
        scores = {"items": [], "totals": [], "matrices": [], "generations": []}
        for split in cell.settings["eval.splits"]:
            for method in ("human", *cell.settings["methods"]):
                means = {name: x + shifts(cell.settings, split).get((method, name), 0) for name, x in levels.items()}
                if "attribution" in means:
                    means["attribution_excess"] = means["attribution"] - 0.7
                if method == "human":
                    means = {"attribution": 0.7} if "attribution" in means else {}
                _add(scores, {"method": method, "split": split, "annotator": annotator}, means, rng)
        storage.write_json(cell.folder / "s.json", scores)
        parameters = dict.fromkeys(["total", "non_embedding", "trainable"], int(float(size)))
        own = {"settings": cell.settings, "parameters": parameters, "model": {"family": family}, "models": {}}
        own["predictions"] = [_predictions(cell, annotator, method) for method in cell.settings["methods"]]
        cell.finish(own | {"scores": [f"cells/{cell.id}/s.json"]} | record(cell.settings))
    return Findings(publish(Workdir.open(folder)), "demo", selection)


def _predictions(cell, annotator, method):
    """Its one sample parses, and its greedy text does not."""
    sample = {"text": "", "label": "good", "explanation": HOSTILE, "stopped": True}
    greedy = {"text": f"Garbled by {method}", "label": None, "explanation": "", "stopped": False}
    storage.write_records(cell.folder / f"{method}.jsonl", [{"item": "0", "greedy": greedy, "samples": [sample]}])
    return {"method": method, "annotator": annotator, "split": "test", "path": f"cells/{cell.id}/{method}.jsonl"}


def _add(scores, place, means, rng):
    noise = rng.normal(0, 0.02, 40)
    for index, x in enumerate(noise - noise.mean()):
        scores["items"].append(
            {**place, "item": str(index), "tokens": 9, "responses": 1}
            | {name: mean + x for name, mean in means.items()}
        )
    scores["totals"] += [{**place, "annotator": "all", "metric": name, "value": mean} for name, mean in means.items()]
    texts = dict.fromkeys(["inputs", "label", "explanation", "human_label", "human_explanation"], HOSTILE)
    scores["generations"] += [{**place, "item": "0", **texts}] * (place["method"] != "human")


def sizes(family, *counts):
    return axis("model.name", [f"{family}/{count}" for count in counts])


def log_size(settings):
    return np.log10(float(settings["model.name"].split("/")[1]))
