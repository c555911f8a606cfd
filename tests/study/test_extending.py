"""The examples of docs/guides/extending.md, and the Python API, as a researcher uses them."""

import collections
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
from capo_jax.methods import backbone
from capo_jax.settings import registry
from capo_jax.settings.config import ADDED
from tests import support
from tests.study.test_launching import TPU, gcloud

PAGE = (pathlib.Path(__file__).parents[2] / "docs/guides/extending.md").read_text()
EXAMPLES = dict(
    zip(("hinge", "clipped", "lion", "method", "metric"), re.findall(r"```python\n(.*?)```", PAGE, re.S), strict=True)
)
FUNCTIONS = (pathlib.Path(__file__).parent / "extensions/hinge.py").read_text()


def forget():
    for table in registry._registered, registry.RECALLED, ADDED:
        table.clear()


@pytest.fixture(autouse=True)
def _nothing_stays_registered():
    yield
    forget()


def write(folder, code):
    (folder / "mine.py").write_text(code.replace('"smoke"', repr(support.LEAN)))
    return str(folder / "mine.py")


def stage_names(workdir):
    return {path.name for path in (workdir / "stages").iterdir()}


@pytest.mark.full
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
        ('"loss", "hinge"', '"los", "hinge"', "line 10: Unknown kind of function 'los'"),
        ('"metric", "length_gap"', '"metric", "nll"', "A metric cannot be called 'nll'"),
        ("longer(target, other)", "longer(target)", "must take (target, other)"),
        ("other.explanation", "other.text", "mine.py, line 18: the contrast longer failed. AttributeError"),
        ('("length_gap",)', '("length",)', "Did you mean 'length_gap'?"),
    ],
)
def test_a_mistake_in_a_function_gets_one_message(old, new, message, tmp_path, capsys):
    assert cli.main(["run", "--config", write(tmp_path, FUNCTIONS.replace(old, new)), f"--workdir={tmp_path}/w"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("launcher", ["slurm", "wandb", "tpu"])
def test_launchers_carry_the_functions_to_their_workers(launcher, tmp_path, monkeypatch):
    method = EXAMPLES["method"].replace("settings = {", 'settings = {"capo.loss": "hinge", ')
    path = write(tmp_path, FUNCTIONS.partition("def get_config")[0] + method)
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

    entry = runpy.run_path(write(tmp_path, EXAMPLES["method"]))["method"]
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
    forget()
    assert cli.main(["report", str(tmp_path / "w")]) == 0
    run = capo_jax.open_run(tmp_path / "w", cell=1)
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


@pytest.mark.parametrize("name", ["hinge", *(pytest.param(name, marks=pytest.mark.full) for name in [*EXAMPLES][1:])])
def test_an_example_runs_from_its_own_file(name, finished_run, tmp_path):
    assert len(EXAMPLES[name].splitlines()) < 40
    shutil.copytree(finished_run[0] / "stages", tmp_path / "w/stages")
    before, config = stage_names(tmp_path / "w"), write(tmp_path, EXAMPLES[name])
    assert cli.main(["sweep", "--config", config, *finished_run[1][3:], f"--workdir={tmp_path}/w"]) == 0
    forget()
    made = collections.Counter(own.partition("-")[0] for own in stage_names(tmp_path / "w") - before)
    expected = {
        "hinge": {"capo": 4},
        "clipped": {"reference": 2, "capo": 2},
        "lion": {"sft": 2, "reference": 2, "capo": 2},
        "method": {"sft_disputed": 2, "capo_disputed": 2},
        "metric": {"capo": 2},
    }
    assert {title: count for title, count in made.items() if title not in ("predict", "score")} == expected[name]
    run = capo_jax.open_run(tmp_path / "w", cell=0)
    if name == "hinge":
        assert "hinge.margin" in (tmp_path / "w/report/tables/ablations.csv").read_text()
        models = [capo_jax.open_run(tmp_path / "w", cell)._trained.record["models"] for cell in (0, 1)]
        low, high = (storage.read_records(tmp_path / "w" / own["capo"]["Ann1"]["curve"])[0]["loss"] for own in models)
        assert 0.5 < high - low < 1.501
    elif name == "method":
        assert cli.main(["report", str(tmp_path / "w")]) == 0
        verdict = (
            r"On demo \(test\)[^.]*capo_disputed.*held-out NLL.*sft_disputed|NLL between capo_disputed and sft_disputed"
        )
        assert re.search(verdict, (tmp_path / "w/report/index.html").read_text())
    assert ("length_gap" in set(run.results.metric)) == (name == "metric")


@pytest.mark.full
def test_a_users_keys_are_tuned_and_their_control_gets_as_many_trials(finished_run, tmp_path):
    shutil.copytree(finished_run[0] / "stages", tmp_path / "w/stages")
    code = EXAMPLES["hinge"].partition("def get_config")[0] + EXAMPLES["method"]
    tuning = support.flags({"capo.loss": "hinge", "tune.keys": "hinge.margin", "tune.max_trials": 4})
    assert (
        cli.main(["run", "--config", write(tmp_path, code), *finished_run[1][3:], *tuning, f"--workdir={tmp_path}/w"])
        == 0
    )
    trials = pd.read_csv(tmp_path / "w/tuning.csv").groupby(["method", "key"]).setting.nunique()
    assert trials["capo_disputed", "hinge.margin"] == trials["sft_disputed", "sft_continued.learning_rate"] >= 3


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("disputed.labels=0", "disputed.labels must be a finite number from 1"),
        ("disputed.labels=two", "must be a whole number"),
        ("disputed.label=2", "Did you mean 'disputed.labels'?"),
        ("tune.keys=disputed.labels", "Unknown value of tune.keys"),
    ],
)
def test_an_added_key_is_checked(flag, message, tmp_path, capsys):
    config = write(tmp_path, EXAMPLES["method"])
    assert cli.main(["run", "--config", config, f"--config.{flag}", f"--workdir={tmp_path}/w"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("key", ["capo.beta", "margin", "wandb.tag", "seed.mine", "a.b.c"])
def test_a_key_that_would_be_lost_or_hide_another_is_refused(key):
    with pytest.raises(CapoError, match=re.escape(key)):
        capo_jax.add_key(key, 1.0)
