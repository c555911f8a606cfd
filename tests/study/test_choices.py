"""The choices that the ablation configs sweep."""

import dataclasses
import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest

import capo_jax
from capo_jax import CapoError, cli, storage
from capo_jax.data import demo
from capo_jax.data.corpus import Annotation
from capo_jax.data.encoding import Codec
from capo_jax.methods.decoder.shrunk import lowest
from capo_jax.settings.config import read_config_file
from tests import support

EXPLAINED = dataclasses.replace(demo.TASK, explains_first=True)


def titles(**settings):
    return {step.title for step in support.experiment(capo_jax.load_config(support.LEAN, settings)).own_steps}


def test_only_a_loss_that_reads_a_reference_runs_that_pass():
    assert titles(**{"capo.loss": "simpo"}) == titles(**{"capo.reference": "none"}) == {"sft", "capo", "predict"}
    assert titles(**{"capo.loss": "token_dpo"}) == {"sft", "reference", "capo", "predict"}
    assert titles(methods=("capo_nce",)) == {"sft", "sft_pooled", "pooled_reference", "capo_nce", "predict"}


def test_an_explanation_that_comes_first_is_written_cut_and_read(tokenizer):
    annotation, codec = Annotation("A", "neutral", "it is\nplain " * 6), Codec(tokenizer, EXPLAINED)
    whole, text = codec.response(annotation), " ".join(annotation.explanation.split())
    assert codec.text(whole.text_ids) == f"Explanation: {text}\nLabel: neutral\n" and whole.ids[-1] == codec.eos
    assert EXPLAINED.parse(codec.text(whole.text_ids)) == ("neutral", text)
    assert EXPLAINED.parse("Label: neutral\nExplanation: plain") is None
    for most in len(whole.ids) - 1, len(whole.ids) - 5:
        cut = dataclasses.replace(codec, max_response_tokens=most).response(annotation)
        label, kept = EXPLAINED.parse(codec.text(cut.ids))
        assert (len(cut.ids), cut.cut, label) == (most, True, "neutral")
        assert text.startswith(kept) and codec.eos not in cut.ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"methods": ("posthoc",)}, "must be label_first"), ({"data.source": "labels.csv"}, "not every label")],
)
def test_what_needs_the_label_first_is_refused(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{i},text {i},{name},{'xy'[i % 2]}" for i in range(30) for name in "AB"]
    (tmp_path / "labels.csv").write_text("\n".join(["id,text,annotator,label", *rows]))
    config = capo_jax.load_config(support.LEAN, settings | {"data.order": "explanation_first"})
    with pytest.raises(CapoError, match=message):
        support.experiment(config).check()


@pytest.mark.parametrize("best", [0, 0.3, 1])
def test_shrinkage_finds_the_lowest_point_with_the_ends(best):
    assert lowest(lambda push: (push - best) ** 2) == pytest.approx(best, abs=0.03 if best == 0.3 else 0)


@pytest.mark.full
def test_samples_serve_items_with_one_annotator_and_the_control_keeps_capos_steps(tmp_path, capsys):
    items = list(demo.generate_items("train"))[:120]
    rows = [{"id": i.id, **i.inputs, **i.annotations[n % 2]._asdict()} for n, i in enumerate(items)]
    pd.DataFrame(rows).drop(columns=["round", "intensity"]).to_csv(tmp_path / "alone.csv", index=False)
    settings = {"data.source": tmp_path / "alone.csv", "capo.contrast_source": "samples", "lora.rank": 0}
    settings |= {"methods": "sft_continued,capo", "sft.epochs": 6, "data.max_prompt_tokens": 96}
    arguments = ["--config", support.LEAN, *support.flags(settings), f"--workdir={tmp_path}/w"]
    assert cli.main(["sweep", *arguments, "--dry-run"]) == 0
    assert cli.main(["run", *arguments]) == 0
    models = capo_jax.open_run(tmp_path / "w")._trained.record["models"]
    curves = [
        storage.read_records(tmp_path / "w" / models[name]["Ann1"]["curve"]) for name in ("capo", "sft_continued")
    ]
    assert models["capo"]["Ann1"]["counts"]["pairs"] > models["capo"]["Ann1"]["counts"]["targets"]
    assert len(curves[0]) == len(curves[1]) and curves[0][0]["nll"] == pytest.approx(curves[1][0]["nll"], rel=1e-4)
    assert curves[0][0]["rewards/margins"] == pytest.approx(0, abs=1e-4)  # Each sample has its own reference score.


@pytest.mark.full
def test_the_new_methods_run_with_the_explanation_first_and_export(tiny_model, tmp_path, capsys):
    import torch

    from third_party import transformers_reference as reference

    settings = {"data.order": "explanation_first", "capo.contrast_source": "both", "capo.samples": 2, "lora.rank": 0}
    settings |= {"methods": "sft,sft_shrunk,capo_nce", "sft.init": "pooled", "eval.splits": "test", "sft.epochs": 8}
    assert cli.main([*support.run_arguments(tiny_model("llama"), **settings), f"--workdir={tmp_path}/w"]) == 0
    assert "CAPO-NCE" in (tmp_path / "w/report/index.html").read_text()
    run, inputs = capo_jax.open_run(tmp_path / "w"), next(iter(demo.generate_items("test"))).inputs
    figures, trained = run.results.set_index(["annotator", "method", "metric"]).value, run._trained
    assert figures["all", "sft", "parse_rate"] > 0.5 and 0 <= figures["Ann1", "sft_shrunk", "personal_share"] <= 1
    assert trained.record["models"]["capo_nce"]["Ann1"]["counts"]["pairs"] > 3 * 16  # More than the other people's.

    out = tmp_path / "model"
    assert cli.main(["export", f"{tmp_path}/w", "--annotator=Ann1", "--method=sft_shrunk", f"--out={out}"]) == 0
    assert json.loads((out / "prompt_template.json").read_text())["response"].startswith("Explanation: ")
    model, codec, prompt = reference.load(out), trained.codec, trained.codec.prompt(inputs).ids
    with torch.no_grad():
        written = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=codec.max_response_tokens)
    [answer] = run.generate([inputs], "Ann1", "sft_shrunk")
    assert answer["text"] == codec.text([i for i in written[0, len(prompt) :].tolist() if i != codec.eos])

    # At a temperature near 0 every draw is the greedy explanation, and the labels' probabilities are those after it.
    cold = dataclasses.replace(trained.runner("Ann1", "sft_shrunk"), temperature=1e-3)
    [shares] = trained.label_probabilities([inputs], cold)
    assert codec.task.labels[np.argmax(shares)] == answer["label"] and shares.sum() == pytest.approx(1)


@pytest.mark.full
@pytest.mark.parametrize(
    "cells",
    [
        {"loss": 3, "reference": 1, "contrast_source": 2, "order": 1, "optimizer": 3},
        {"loss": 4, "reference": 2, "contrast_source": 1, "optimizer": 1},
    ],
    ids=["token_dpo, pooled, both, explanation first, lion", "simpo, none, samples, betas"],
)
def test_the_ablations_run_on_two_devices_and_resume_after_a_kill(cells, tiny_model, tmp_path):
    """One cell of each, all at once. The killed run starts from a copy of the other's SFT, and is stopped in CAPO."""
    changed = {"methods": read_config_file("ablate_reference").settings["methods"]} if "order" in cells else {}
    for name, number in cells.items():
        changed |= read_config_file(f"ablate_{name}").cells[number]
    small = support.SMALL | {"data.annotators": ("Ann1", "Ann2"), "model.name": str(tiny_model("llama"))}
    small |= {"sft.epochs": 12, "capo.epochs": 3, "capo.samples": 2, "eval.samples": 1, "lora.rank": 8}
    changed |= {"sft.learning_rate": 1e-2}
    code = "import capo_jax\ncapo_jax.load_config('ablate_optimizer')\n"
    code += f"get_config = lambda: capo_jax.load_config({support.LEAN!r}, {small | changed})\n"
    (tmp_path / "mine.py").write_text(code)
    command, two = ["run", "--config", tmp_path / "mine.py", "--workdir"], support.simulated(2)
    support.capo(*command, tmp_path / "whole", env=two)

    for step in (tmp_path / "whole/stages").glob("sft*"):
        shutil.copytree(step, tmp_path / "killed/stages" / step.name)
    process = support.start(*command, tmp_path / "killed", env=two)
    support.wait_until(support.exists(tmp_path / "killed", "stages/capo-*/attempt-1/step-3"), process)
    process.kill()
    support.finish(process, -signal.SIGKILL)
    support.capo(*command, tmp_path / "killed", env=two)
    assert any((tmp_path / "killed").glob("stages/capo-*/attempt-2"))
    whole, killed = (
        pd.read_csv(tmp_path / own / "results.csv").query("metric == 'nll'") for own in ("whole", "killed")
    )
    assert len(whole) and killed.value.tolist() == pytest.approx(whole.value.tolist(), abs=1e-4)
    assert np.prod([*capo_jax.open_run(tmp_path / "killed")._trained.record["devices"]["mesh"].values()]) == 2
