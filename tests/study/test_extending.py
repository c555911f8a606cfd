"""The examples of docs/extending.md, and the Python API, as a researcher uses them."""

import json
import pathlib
import re
import runpy
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

import capo_jax
from capo_jax import CapoError, cli, storage
from capo_jax.data.builders import load_corpus
from capo_jax.data.packing import ResponseGroup
from capo_jax.methods import backbone
from capo_jax.methods.table import METHODS
from capo_jax.models import sources
from capo_jax.settings import registry
from tests import support
from tests.study.test_launching import TPU, gcloud

PAGE = (pathlib.Path(__file__).parents[2] / "docs/extending.md").read_text()
FUNCTIONS, METHOD, FAMILY = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def forget():
    registry._registered.clear()


@pytest.fixture(autouse=True)
def _nothing_stays_registered():
    yield
    forget()


def write(folder, code):
    (folder / "mine.py").write_text(code.replace('"smoke"', repr(support.LEAN)))
    return str(folder / "mine.py")


def stage_names(workdir):
    return {path.name for path in (workdir / "stages").iterdir()}


def test_registered_functions_train_and_score_and_an_edit_redoes_capo_alone(finished_run, tmp_path, capsys):
    workdir = shutil.copytree(finished_run[0], tmp_path / "run")

    def run(code):
        before = stage_names(workdir)
        assert cli.main(["run", "--config", write(tmp_path, code), *finished_run[1][3:], f"--workdir={workdir}"]) == 0
        record = capo_jax.open_run(workdir)._trained.record
        first = storage.read_records(workdir / record["models"]["capo"]["Ann2"]["curve"])[0]
        return {name.partition("-")[0] for name in stage_names(workdir) - before}, first["loss"] - first["nll"]

    redone, first_loss = run(FUNCTIONS)
    assert redone == {"capo", "predict", "score"} and 0.5 < first_loss < 1.001  # The margin, for targets with a pair.
    assert "length_gap" in capsys.readouterr().out
    assert run(FUNCTIONS + "# A remark.\n")[0] == set()
    assert run(FUNCTIONS.replace("MARGIN = 1.0", "MARGIN = 2.0")) == (redone, pytest.approx(2 * first_loss, rel=1e-3))

    forget()
    (tmp_path / "mine.py").unlink()
    assert cli.main(["report", str(workdir)]) == 0
    assert "length_gap" in (workdir / "report/index.html").read_text()
    assert "length_gap" in set(pd.read_csv(workdir / "comparisons.csv").metric)
    opened, items = capo_jax.open_run(workdir), load_corpus("demo").splits["dev"][:6]
    assert opened._tables.better("length_gap") == "lower"
    (stored,) = (p for p in opened._trained.record["predictions"] if (p["method"], p["annotator"]) == ("capo", "Ann1"))
    predictions = storage.read_records(workdir / stored["path"])
    gaps = [
        abs(len(sample["explanation"]) - len(item.by("Ann1")[0].explanation))
        for item, prediction in zip(items, predictions, strict=True)
        for sample in prediction["samples"]
    ]
    values = opened.results.set_index(["method", "annotator", "metric"]).value
    assert (values["capo", "Ann1", "length_gap"], values["human", "all", "length_gap"]) == pytest.approx(
        (np.mean(gaps), 0), rel=1e-5
    )
    assert opened.generate([items[0].inputs], "Ann1")[0]["text"] == predictions[0]["greedy"]["text"]


@pytest.mark.parametrize(
    ("old", "new", "redone"),
    [
        ("maximum(0,", "maximum(0.1,", {"capo", "predict", "score"}),
        (") > len(", ") >= len(", {"capo", "sft_continued", "predict", "score"}),
        ("min(abs(", "max(abs(", {"score"}),
    ],
)
def test_a_functions_source_is_in_the_hash_of_the_steps_that_use_it(old, new, redone, tmp_path):
    def stages(code):
        config = capo_jax.load_config(write(tmp_path, code), {"methods": ("sft_continued", "capo")})
        write(tmp_path, "# Edited while the run goes on.\n")
        return {step.name for step in support.experiment(config).steps}

    before = stages(FUNCTIONS)
    assert stages(FUNCTIONS) == before
    assert {key.partition("-")[0] for key in stages(FUNCTIONS.replace(old, new)) - before} == redone


def test_helpers_closures_and_code_typed_at_a_prompt_are_hashed_too():
    code = "def scale(): return {}\ndef make(k): return lambda text, own: k * scale()\nregister(make({}))"

    def source_hash(*values):
        exec(code.format(*values), {"register": capo_jax.register("metric", "m"), "__name__": "__main__"})
        return registry.find("metric", "m").digest

    assert len({source_hash(1, 1), source_hash(1, 1), source_hash(2, 1), source_hash(1, 2)}) == 3


def test_a_registered_contrast_chooses_the_pairs(tmp_path, capsys):
    assert cli.main(["data", "pairs", "--config", write(tmp_path, FUNCTIONS)]) == 0
    pairs = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    lengths = [[len(pair[side].partition("Explanation: ")[2]) for side in ("chosen", "rejected")] for pair in pairs]
    assert len(pairs) > 100 and all(chosen < rejected for chosen, rejected in lengths)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"loss", "hinge"', '"los", "hinge"', "line 9: Unknown kind of function 'los'"),
        ('"metric", "length_gap"', '"metric", "nll"', "A metric cannot be called 'nll'"),
        ("longer(target, other)", "longer(target)", "must take (target, other)"),
        ("other.explanation", "other.text", "mine.py, line 17: the contrast longer failed. AttributeError"),
        ('("length_gap",)', '("length",)', "Did you mean 'length_gap'?"),
    ],
)
def test_a_mistake_in_a_function_gets_one_message(old, new, message, tmp_path, capsys):
    assert cli.main(["run", "--config", write(tmp_path, FUNCTIONS.replace(old, new)), f"--workdir={tmp_path}/w"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("launcher", ["slurm", "wandb", "tpu"])
def test_launchers_carry_the_functions_to_their_workers(launcher, tmp_path, monkeypatch):
    path = write(tmp_path, FUNCTIONS)
    expected = set(support.experiment(capo_jax.load_config(path)).steps)
    if launcher == "tpu":
        monkeypatch.setenv("PATH", gcloud(tmp_path, [0])["PATH"])
        assert cli.main([*TPU, "--config", path]) == 0
        with tarfile.open(tmp_path / "bundle.tar") as bundle:
            bundle.extract("sweep.json", tmp_path / "w", filter="data")
    else:
        monkeypatch.setattr("capo_jax.cli.launch._run", (started := []).append)
        monkeypatch.setattr(shutil, "which", lambda program: program)
        assert cli.main(["launch", launcher, "--config", path, f"--workdir={tmp_path}/w"]) == 0
    (frozen,) = (tmp_path / "w").rglob("sweep.json")
    assert launcher == "tpu" or any(str(frozen) in text for text in started[0].files.values())
    forget()
    (tmp_path / "mine.py").unlink()
    assert set(support.experiment(capo_jax.load_config(str(frozen))).steps) == expected


def test_a_notebook_sweeps_a_new_method_and_uses_its_models(finished_run, tiny_model, tmp_path, monkeypatch, capsys):
    import peft

    from third_party import transformers_reference as reference

    entry = runpy.run_path(write(tmp_path, METHOD))["ENTRY"]
    monkeypatch.setitem(METHODS.known, entry.name, entry)
    shutil.copytree(finished_run[0] / "stages", tmp_path / "w/stages")
    small = support.SMALL | {"data.annotators": ["Ann1", "Ann2"], "model.name": str(tiny_model("llama"))}
    cells = capo_jax.axis("methods", [("sft", "capo"), ("sft", entry.name)])
    results = capo_jax.sweep(capo_jax.load_config(support.LEAN, small), cells, tmp_path / "w")
    pd.testing.assert_frame_equal(results, capo_jax.open_run(tmp_path / "w").results)
    with pytest.raises(CapoError, match="2 cells"):
        capo_jax.open_run(tmp_path / "w").generate([], "Ann1")

    run, items = capo_jax.open_run(tmp_path / "w", cell=1), load_corpus("demo").splits["train"][:16]
    assert set(run.results.cell) == {1} and set(run.comparisons.baseline) == {"sft", "human"}
    disputed = sum(len({a.label for a in item.annotations}) > 1 for item in items)
    assert run._trained.record["models"][entry.name]["Ann1"]["counts"]["items"] == disputed < 16
    assert cli.main(["report", str(tmp_path / "w")]) == 0
    assert "capo_disputed - sft" in (tmp_path / "w/report/tables/gains.csv").read_text()

    use = [str(tmp_path / "w"), "--cell=1", "--annotator=Ann2", f"--method={entry.name}"]
    asked = [{"id": item.id, **item.inputs} for item in items[:2]]
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, asked)))
    assert cli.main(["export", *use, f"--out={tmp_path}/adapter"]) == 0
    capsys.readouterr()
    assert cli.main(["generate", *use, f"--input={tmp_path}/items.jsonl"]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert run.generate(asked, annotator="Ann2", method=entry.name) == printed

    monkeypatch.setattr(backbone, "load_weights", None)  # The model is loaded already.
    model, codec = (
        peft.PeftModel.from_pretrained(reference.load(tiny_model("llama")), tmp_path / "adapter"),
        run._trained.codec,
    )
    prompt, texts = codec.task.prompt(items[0].inputs), ["Label: neutral", "Label: positive"]
    expected = [reference.response_logprob(model, codec.plain(prompt, True), codec.plain(text)) for text in texts]
    for given in prompt, items[0].inputs:
        assert run.score(given, texts, annotator="Ann2", method=entry.name) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(CapoError, match="must be a list"):
        run.score(prompt, "Label: neutral", "Ann2", "sft")


def test_a_new_family_scores_as_transformers_does(tmp_path, monkeypatch):
    import transformers

    from third_party import transformers_reference as reference

    monkeypatch.setitem(sources.DECODERS, "mistral", runpy.run_path(write(tmp_path, FAMILY))["Mistral"])
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=50, num_hidden_layers=1, sliding_window=None, **sizes)
    transformers.MistralForCausalLM(config).save_pretrained(tmp_path / "model")
    expected = reference.response_logprob(reference.load(tmp_path / "model"), (1, 2, 3), (4, 5))
    [[found]] = support.runner(tmp_path / "model").score([ResponseGroup((1, 2, 3), ((4, 5),))])
    assert found == pytest.approx(expected, abs=1e-4)
