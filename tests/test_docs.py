"""The docs name everything that the product offers, and their commands and links are sound."""

import pathlib
import re
import shlex

import pytest

import capo_jax
from capo_jax import cli
from capo_jax.methods.table import METHODS
from capo_jax.settings.config import DEFAULTS, parse_overrides
from tests.support import read_table

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "third_party/README.md", *sorted(ROOT.glob("docs/*.md"))]


def quoted(*names):
    return {word for name in names for word in re.findall(r"`([\w.]+)[`(]", (ROOT / "docs" / name).read_text())}


def test_every_key_method_metric_and_public_name_is_described(finished_run):
    assert set(DEFAULTS) <= quoted("config.md", "data.md")
    assert set(METHODS) <= quoted("method.md", "rivals.md")
    metrics = {row["metric"] for row in read_table(finished_run[0] / "results.csv")}
    assert {metric.removeprefix("style_kl_") for metric in metrics} <= quoted("metrics.md")
    assert set(capo_jax.__all__) <= quoted("api.md")
    assert all(getattr(capo_jax, name) for name in capo_jax.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text().replace("\\\n", " ")
    for command in re.findall(r"^capo (.*)", text, re.M):
        parse_overrides(cli.parse(shlex.split(command, comments=True)).keywords.get("overrides", ()))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
