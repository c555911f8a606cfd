"""The docs name everything that the product offers, their commands and links are sound, and the tutorial runs."""

import json
import multiprocessing
import pathlib
import re
import shlex
import sys

import pytest

import capo_jax
from capo_jax import cli
from capo_jax.methods.table import METHODS
from capo_jax.settings.config import parse_overrides, shipped_configs
from docs import generate
from tests import support

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "third_party/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def quoted(*names):
    return {word for name in names for word in re.findall(r"`([\w.]+)[`(]", (ROOT / "docs" / name).read_text())}


def test_the_pages_of_keys_and_commands_are_what_make_docs_writes():
    with multiprocessing.get_context("spawn").Pool(1) as fresh:  # Other tests register choices of their own.
        pages = fresh.apply(generate.pages)
    assert {path: path.read_text() for path in pages} == pages


def test_every_method_metric_config_and_public_name_is_described(finished_run):
    assert set(METHODS) <= quoted("reference/method.md", "reference/rivals.md")
    metrics = {row["metric"] for row in support.read_table(finished_run[0] / "results.csv")}
    assert {metric.removeprefix("style_kl_") for metric in metrics} <= quoted("reference/metrics.md")
    assert set(shipped_configs()) <= quoted("guides/sweeps.md")
    members = {name for name in vars(capo_jax.Run) if not name.startswith("_")}
    assert {*capo_jax.__all__, *members} <= quoted("reference/python.md")
    assert all(getattr(capo_jax, name) for name in capo_jax.__all__)


@pytest.mark.parametrize("page", [*PAGES, support.TUTORIAL], ids=lambda page: str(page.relative_to(ROOT)))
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


@pytest.mark.full
def test_the_tutorial_runs_and_shows_both_bars(tmp_path):
    cells, displayed = support.run_tutorial(sys.executable, tmp_path)
    shown = json.dumps([cell.get("outputs") for cell in cells])
    assert "the NLL of sft follows" in shown and "hinge.margin" in shown and "model.safetensors" in shown
    assert "kind: [good]" in shown and "strict: [bad]" in shown
    assert any("All cells" in own and "loss" in own for own in displayed)
