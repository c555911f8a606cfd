import numpy as np
import pytest

from capo_jax.sweeps import summaries
from capo_jax.workdir.folder import Workdir


def test_the_gain_is_the_primary_comparison_on_dev(tmp_path):
    means = {"sft": 0.4, "sft_continued": 0.5, "sft_matched": 0.65, "capo": 0.7}
    (cell,) = Workdir.plan(tmp_path, "run", [{"methods": list(means), "eval.splits": ("test", "dev")}]).cells
    items, totals, wobble = [], [], np.resize([0.1, -0.1], 40)
    for split, scale in {"dev": 1, "test": 0.5}.items():
        for method, mean in means.items():
            place, values = {"method": method, "split": split}, scale * mean + wobble * (method == "capo")
            scores = [{"item": str(i), "attribution": x, "nll": 2 - x, "tokens": 9} for i, x in enumerate(values)]
            items += [place | {"annotator": "A"} | each for each in scores]
            totals.append(place | {"annotator": "all", "metric": "attribution", "value": scale * mean})
    record = {"settings": cell.settings, "model": {"family": "any"}, "models": {}, "devices": {"kind": "TPU v5"}}
    record |= {"parameters": {"total": 1, "non_embedding": 1}, "flops": 8, "tokens": 4, "seconds": 2}
    found = summaries.summary(cell, record, {"items": items, "totals": totals, "matrices": [], "curves": []})
    margin = 2.02 * 0.1 / np.sqrt(39)  # Student's t.
    assert list(found.values())[:3] == pytest.approx([-0.2, -0.2 - margin, -0.2 + margin], abs=0.005)
    assert found["gain_of"] == "capo - sft_continued, nll on dev; lower is better"
    assert found["attribution_gain"] == pytest.approx(0.05)
    assert (found["attribution"], found["test/sft/all/attribution"], found["device"]) == (0.7, 0.2, "TPU v5")
