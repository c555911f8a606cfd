import pytest

from tests import support
from tests.support import read_table


@pytest.mark.full
def test_the_planted_styles_are_learnt_at_every_size(tmp_path):
    output = support.capo("sweep", "--config", "quickstart", "--workdir", tmp_path, env={"HF_HUB_OFFLINE": "1"}).stdout
    rows = [row for row in read_table(tmp_path / "results.csv") if row["annotator"] == "all"]
    value = {(row["cell"], row["method"], row["metric"]): float(row["value"]) for row in rows}
    for cell in "012":
        for method in ("sft", "capo"):
            assert value[cell, method, "attribution"] > 0.5  # Chance is 0.25.
            assert value[cell, method, "parse_rate"] > 0.8
        for baseline in ("sft", "sft_continued"):
            assert value[cell, "capo", "preference_margin"] > value[cell, baseline, "preference_margin"]
    assert "held-out NLL is" in output and "the NLL of sft follows" in output and "grows with size" not in output
    assert {row["method"] for row in read_table(tmp_path / "tuning.csv")} == {"sft_pooled", "sft"}
    assert str(tmp_path / "report/index.html") in output
