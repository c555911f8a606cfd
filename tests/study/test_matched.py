"""The baselines at equal cost, and the curves along temperatures."""

import dataclasses
import json
import math

import numpy as np
import pandas as pd
import pytest

import capo_jax
from capo_jax import cli, storage
from capo_jax.data.builders import load_corpus
from capo_jax.errors import CapoError
from capo_jax.methods.decoder.matched import Match, find_push
from capo_jax.steps.store import Context, Store
from capo_jax.use.trained import TrainedCell
from tests import support

METHODS = ("sft", "sft_continued", "sft_matched", "sft_extrapolated", "capo")
COSTLY = {"methods": ",".join(METHODS), "capo.nll_weight": 0, "capo.learning_rate": 3e-3, "train.checkpoint_every": 99}


@pytest.fixture(scope="module")
def matched_run(tmp_path_factory, tiny_model):
    workdir = tmp_path_factory.mktemp("matched")
    arguments = support.run_arguments(tiny_model("llama"), **COSTLY, **{"eval.temperatures": 0.5})
    return workdir, support.capo(*arguments, "--workdir", workdir).stdout


def figures(workdir):
    return (
        pd.read_csv(workdir / "results.csv")
        .query("split == 'dev'")
        .set_index(["metric", "method", "annotator"])
        .value.sort_index()
    )


def assert_matched_or_explained(workdir, output):
    """Returns how many baselines of how many annotators were pushed."""
    found, pushed = figures(workdir), 0
    for method, figure, neutral in ("sft_matched", "temperature", 1), ("sft_extrapolated", "extrapolation", 0):
        for annotator, value in found[figure, method].drop("all").items():
            if abs(found["nll", method, annotator] - found["nll", "capo", annotator]) > 0.005:
                assert value == neutral
                assert any(f"{method} is just" in line and annotator in line for line in output.splitlines())
            pushed += value != neutral
    return pushed


def test_both_baselines_have_capos_dev_nll_and_the_matched_one_leads_the_table(matched_run):
    assert assert_matched_or_explained(*matched_run) == 4
    found = figures(matched_run[0])
    assert (found["temperature", "sft_matched"] < 1).all() and (found["extrapolation", "sft_extrapolated"] > 0).all()
    assert "minus sft_matched" in matched_run[1]
    primary = pd.read_csv(matched_run[0] / "comparisons.csv").query("primary")
    assert primary[["method", "baseline", "annotator", "metric"]].to_numpy().tolist() == [
        ["capo", "sft_continued", "all", "nll"]
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    "arguments",
    [
        ["--config", "smoke"],
        ["--config", "varierr", *support.flags({"model.name": "EleutherAI/pythia-14m", "data.max_items": 32})],
    ],
    ids=["smoke", "pythia"],
)
def test_the_baselines_match_on_smoke_and_on_a_real_model(arguments, tmp_path, public_data):
    more = {"methods": ",".join(METHODS), "capo.learning_rate": 1e-3, "eval.encoder": "", "eval.samples": 2}
    output = support.capo("run", *arguments, *support.flags(more), "--workdir", tmp_path).stdout
    assert assert_matched_or_explained(tmp_path, output) > 0


def exported(workdir, method, base, folder, annotator="Ann1", merge=False):
    import peft

    from third_party import transformers_reference as reference

    flags = ["--annotator", annotator, "--method", method, "--out", str(folder), *["--merge"] * merge]
    assert cli.main(["export", str(workdir), *flags]) == 0
    return reference.load(folder) if merge else peft.PeftModel.from_pretrained(reference.load(base), folder)


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_holds_its_temperature(merge, matched_run, tiny_model, tmp_path):
    import torch

    workdir, codec = matched_run[0], TrainedCell(matched_run[0]).codec
    model = exported(workdir, "sft_matched", tiny_model("llama"), tmp_path, merge=merge)
    assert figures(workdir)["temperature", "sft_matched", "Ann1"] < 0.99
    scores = pd.read_csv(workdir / "scores.csv").query("method == 'sft_matched' and annotator == 'Ann1'")
    for item in load_corpus("demo").splits["dev"][:3]:
        prompt, response = codec.prompt(item.inputs).ids, codec.response(item.by("Ann1")[0]).ids
        with torch.no_grad():
            logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        nll = torch.nn.functional.cross_entropy(logits, torch.tensor(response))
        assert scores.nll[scores["item"] == item.id].item() == pytest.approx(nll.item(), abs=1e-4)


def test_the_extrapolated_update_is_the_formulas_and_exports_and_generates(matched_run, tiny_model, tmp_path, capsys):
    from third_party import transformers_reference as reference

    def update(model):
        layers = (layer for layer in model.modules() if hasattr(layer, "get_delta_weight"))
        return np.concatenate([layer.get_delta_weight("default").detach().numpy().ravel() for layer in layers])

    workdir, base = matched_run[0], tiny_model("llama")
    model, push = exported(workdir, "sft_extrapolated", base, tmp_path / "own"), figures(workdir)["extrapolation"]
    everyone = support.run_arguments(base, **{"data.annotators": "", "methods": "sft", "train.checkpoint_every": 99})
    assert cli.main([*map(str, everyone), "--workdir", str(tmp_path / "sft")]) == 0
    own, *others = (update(exported(tmp_path / "sft", "sft", base, tmp_path / f"{n}", f"Ann{n}")) for n in range(1, 5))
    expected = own + push["sft_extrapolated", "Ann1"] * (own - np.mean(others, axis=0))
    assert support.relative_error(update(model), expected) < 1e-3

    codec, inputs = TrainedCell(workdir).codec, load_corpus("demo").splits["dev"][0].inputs
    (tmp_path / "items.jsonl").write_text(json.dumps(inputs))
    capsys.readouterr()
    asked = ["--annotator=Ann1", "--method=sft_extrapolated", f"--input={tmp_path}/items.jsonl"]
    assert cli.main(["generate", str(workdir), *asked]) == 0
    greedy = reference.greedy(model, codec.prompt(inputs).ids, codec.max_response_tokens, codec.eos)
    assert json.loads(capsys.readouterr().out)["text"] == codec.text(greedy)


def test_the_matching_reads_no_test_item():
    config = capo_jax.load_config(support.LEAN, {"methods": METHODS, "eval.splits": ("dev", "test")})
    corpus = load_corpus("demo")

    def keys(**splits):
        given = dataclasses.replace(corpus, splits={**corpus.splits, **splits})
        return [step.name for step in support.experiment(config, given).steps if isinstance(step, Match)]

    assert len(keys()) == 8
    assert keys(test=corpus.splits["test"][5:]) == keys()
    assert not set(keys(dev=corpus.splits["dev"][5:])) & set(keys())
    config.eval.splits = ("test",)
    with pytest.raises(CapoError, match="sft_matched is fitted on dev items"):
        support.experiment(config, dataclasses.replace(corpus, splits={**corpus.splits, "dev": ()})).check()


def test_the_matching_runs_where_no_test_item_can_be_had(matched_run):
    """Its steps are named without the test split, and here give the same values without it."""
    workdir, corpus = matched_run[0], load_corpus("demo")
    blind = dataclasses.replace(corpus, splits={**corpus.splits, "test": ()})
    experiment = support.experiment(TrainedCell(workdir).config, blind)
    context = Context(Store(storage.absolute(workdir)), experiment.execution)
    steps = [step for step in experiment.steps if isinstance(step, Match) and step.owner == "Ann1"]
    assert len(steps) == 2
    for step in steps:
        assert step.match(context)["push"] == pytest.approx(context.store[step].record["push"], rel=1e-3)


@pytest.mark.parametrize(
    ("gap", "push"),
    [
        (lambda x: x - 0.1, 0.1),
        (lambda x: (x - 1) ** 2 - 1.5, 1 + math.sqrt(1.5)),  # Sharpening helps at first.
        (lambda x: x + 0.1, None),  # There is no cost to match.
        (lambda x: -0.1, None),
        (lambda x: x + 1e-4, 0),
    ],
)
def test_the_search_finds_the_sharper_match_or_none(gap, push):
    assert find_push(gap) == (None if push is None else pytest.approx(push, abs=2e-3))


def test_each_method_has_a_curve_that_passes_through_its_own_figures(matched_run):
    workdir = matched_run[0]
    points, found = pd.read_csv(workdir / "temperatures.csv").query("annotator == 'Ann1'"), figures(workdir)
    assert set(zip(points.method, points.temperature, strict=True)) == {
        (method, temperature) for method in METHODS if method != "sft_matched" for temperature in (0.5, 1)
    }
    for (method, temperature), own in points.groupby(["method", "temperature"]):
        is_own = np.average(own.nll, weights=own.tokens) == pytest.approx(found["nll", method, "Ann1"], abs=1e-4)
        assert is_own == (temperature == 1)
