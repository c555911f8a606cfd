"""An export, loaded by the code on its model card, says what `capo generate` says."""

import json
import re
import shutil

import pytest

from capo_jax import cli
from capo_jax.data.builders import load_corpus
from capo_jax.use.trained import TrainedCell
from tests import support
from tests.data import tokenizing
from tests.models.test_folders import edit_json, save_adapter


def assert_card_gives_our_text(workdir, out, merge, monkeypatch, capsys, method="capo", count=2):
    """Returns whether each of our outputs stopped."""
    arguments = ["export", workdir, "--annotator=Ann1", f"--method={method}", f"--out={out}", *["--merge"] * merge]
    assert cli.main(list(map(str, arguments))) == 0
    (code,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.S)
    trained, items = TrainedCell(workdir), [item.inputs for item in load_corpus("demo").splits["dev"][:count]]
    outputs = trained.generate(items, "Ann1", method)
    monkeypatch.chdir(out)
    for inputs, ours in zip(items, outputs, strict=True):
        capsys.readouterr()
        exec(re.sub(r"(?m)^inputs = .*", "", code), names := {"inputs": inputs})
        assert tuple(names["encoded"]["input_ids"][0].tolist()) == trained.codec.prompt(inputs).ids
        assert capsys.readouterr().out == f"{ours.text}\n"
        assert (names["response"][-1] == trained.codec.eos) == ours.stopped
    return [ours.stopped for ours in outputs]


@pytest.mark.parametrize("merge", [False, True])
def test_the_card_gives_our_text(merge, finished_run, tmp_path, monkeypatch, capsys):
    assert_card_gives_our_text(finished_run[0], tmp_path / "out", merge, monkeypatch, capsys)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == 0
    assert json.loads((tmp_path / "out/prompt_template.json").read_text())["chat_template"] is False
    assert json.loads((tmp_path / "out/capo_settings.json").read_text())["settings"]["model.chat_template"] is False


@pytest.mark.full
@pytest.mark.parametrize(("has_adapter", "chat_template"), [(False, True), (True, False)])
def test_also_for_an_awkward_model(has_adapter, chat_template, tiny_model, tmp_path, monkeypatch, capsys):
    """Its config ties a head of its own, it samples by default, and its tokenizer has each bad habit."""
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    edit_json(model / "config.json", tie_word_embeddings=True)
    edit_json(model / "generation_config.json", do_sample=True, repetition_penalty=1.5)
    tokenizing.sentencepiece().save_pretrained(model)
    if has_adapter:
        save_adapter(model, tmp_path / "adapter", r=3)
        model = tmp_path / "adapter"
    rows = [f"{i},train,Soup {i}.,Ann1,x,Hot." for i in range(16)] + ["0,dev,Tart.,Ann1,x,Hot."]
    (tmp_path / "a.csv").write_text("\n".join(["id,split,review,annotator,label,explanation", *rows]))
    settings = {"methods": "sft", "data.annotators": "Ann1", "data.source": tmp_path / "a.csv", "lora.rank": 16}
    settings |= {"sft.epochs": 60, "sft.learning_rate": 0.01, "train.checkpoint_every": 999, "train.eval_every": 999}
    settings |= {"model.chat_template": chat_template, "data.max_prompt_tokens": 320, "batch.row_length": 512}
    assert cli.main([*support.run_arguments(model, **settings), f"--workdir={tmp_path}/run"]) == 0
    for merge in [True] if has_adapter else [False, True]:
        found = assert_card_gives_our_text(tmp_path / "run", tmp_path / f"{merge}", merge, monkeypatch, capsys, "sft")
        assert any(found)
    if has_adapter:
        assert cli.main(["export", f"{tmp_path}/run", "--annotator=Ann1", "--method=sft", f"--out={tmp_path}/x"]) == 2
        assert "Add --merge" in capsys.readouterr().err


@pytest.mark.full
def test_also_for_a_real_model_with_its_chat_template(tmp_path, monkeypatch, capsys):
    settings = {"methods": "sft", "data.annotators": "Ann1", "data.max_items": 24}
    settings |= {"sft.epochs": 3, "sft.learning_rate": 2e-3, "eval.max_items": 1, "eval.samples": 1}
    settings |= {"data.max_prompt_tokens": 160, "data.max_response_tokens": 48, "batch.row_length": 256}
    settings |= {"train.checkpoint_every": 999, "train.eval_every": 999}
    arguments = support.run_arguments("HuggingFaceTB/SmolLM2-135M-Instruct", **settings)
    assert cli.main([*arguments, f"--workdir={tmp_path}/run"]) == 0
    for merge in (False, True):
        out = tmp_path / str(merge)
        assert all(assert_card_gives_our_text(tmp_path / "run", out, merge, monkeypatch, capsys, "sft", count=5))
        assert json.loads((out / "prompt_template.json").read_text())["chat_template"] is True
