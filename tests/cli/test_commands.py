import json
import subprocess
import sys

import numpy as np
import pytest

from capo_jax import cli, storage
from capo_jax.data.builders import load_corpus
from capo_jax.data.packing import ResponseGroup
from capo_jax.errors import CapoError
from capo_jax.models import export
from capo_jax.use.trained import TrainedCell
from tests import support
from third_party import transformers_reference as reference


@pytest.fixture
def capo(capsys):
    """Runs a command in this process. Gives its JSON lines, or its message if it must fail."""

    def run(*arguments, fails=False):
        status, output = cli.main([str(argument) for argument in arguments]), capsys.readouterr()
        assert status == (2 if fails else 0), output.err
        return output.err if fails else [json.loads(line) for line in output.out.splitlines() if line.startswith("{")]

    return run


def write_lines(path, *lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "capo_jax", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}


def test_help_imports_nothing_heavy():
    assert not {"jax", "numpy", "rich", "transformers", "pandas"} & imported_by("--help")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Missing command"),
        ("swep", "Did you mean 'sweep'"),
        ("run --config smoke", "Missing option '--workdir'"),
        ("sweep --config smoke --dry", "No such option"),
        ("sweep --config smoke --workdir --dry-run", "--workdir needs a value"),
        ("sweep --config smoke --workdir --config.seed=1", "extra argument"),
        ("sweep --config smoke --config.seed --dry-run", "--config.seed needs a value"),
        ("sweep --config smoke --cell 0-3", "several such as 0,1,4, not '0-3'"),
        ("sweep --config smoke --cell 0 --cell=1", "--cell is given more than once"),
        ("report run --predict 1e9 --predict 12e9", "--predict is given more than once"),
        ("status run --config.seed=1", "No such option"),
        ("plan --config smoke --utilization 40", "a share such as 0.4, not '40'"),
        ("bench --config smoke --seconds nan", "a number above 0, not 'nan'"),
        ("bench --config smoke --seconds x", "'--seconds': expected a number above 0, not 'x'"),
        ("launch slurm --config smoke --workdir run --nodes 0", "--nodes"),
        ("launch slurm --config smoke --workdir run --sbatch --dry-run", "--sbatch needs a value"),
    ],
)
def test_a_mistaken_command_line_is_refused(line, message):
    with pytest.raises(CapoError, match=message):
        cli.parse(line.split())
    assert cli.main(line.split()) == 2


def test_a_file_name_need_not_be_utf_8():
    assert cli.parse(["status", "caf\udce9"]).keywords["workdir"] == "caf\udce9"


def test_overrides_stand_anywhere_and_keep_their_text():
    words = ["sweep", "--config.seed", "-1", "--cell=3,0", "--config=smoke", "--config.wandb.group=a=b --c"]
    found = cli.parse(words).keywords
    assert (found["overrides"], found["numbers"]) == (["seed=-1", "wandb.group=a=b --c"], [3, 0])


@pytest.mark.parametrize(("line", "shown"), [("--version", "capo_jax 0."), ("launch tpu -h", "--config.KEY")])
def test_help_and_the_version_run_nothing(line, shown, capsys):
    assert cli.main(line.split()) == 0
    assert shown in capsys.readouterr().out


def test_a_run_imports_neither_pytorch_nor_tensorflow(finished_run):
    modules = imported_by(*finished_run[1], "--workdir", finished_run[0])
    assert "transformers" in modules
    assert not [name for name in modules if name.startswith(("torch.", "tensorflow."))]


def test_check_dump_and_pairs_agree(capo, capsys):
    assert cli.main(["data", "check", "demo", "--json"]) == 0
    dev = json.loads(capsys.readouterr().out)["splits"]["dev"]
    dumped = [line for line in capo("data", "dump", "demo") if line["split"] == "dev"]
    assert (dev["items"], dev["annotations"], dev["annotators"], dev["pairs"]["any"]) == (50, len(dumped), 4, 600)
    assert list(dumped[0]) == ["split", "item", "annotator", "label", "explanation", "inputs"]
    first, *_ = pairs = capo("data", "pairs", "--config", "smoke", "--split", "dev")
    assert 580 < len(pairs) <= 49 * 12  # One item stands in train too, and identical responses are no pair.
    assert (first["item"], first["annotator"]) == (dumped[0]["item"], "Ann1")
    assert dumped[0]["inputs"]["review"] in first["prompt"]
    assert first["chosen"].endswith(dumped[0]["explanation"])
    assert first["rejected"].endswith(dumped[1]["explanation"])


def test_score_matches_transformers(capo, tiny_model, tokenizer, tmp_path):
    line = {"prompt": "The soup was", "responses": [" good.", "ful", " good.", ""]}
    path = write_lines(tmp_path / "in", line, "", {"prompt": "x", "responses": []})
    first, second = capo("score", "--model", tiny_model("gpt_neo"), "--input", path)
    model, prompt = reference.load(tiny_model("gpt_neo")), tokenizer(line["prompt"]).input_ids
    expected = [reference.response_logprob(model, prompt, tokenizer(text).input_ids) for text in line["responses"][:3]]
    np.testing.assert_allclose(first["logprobs"], [*expected, 0], atol=1e-4)
    assert second == {"logprobs": []}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{oops", "not valid JSON"),
        ({"responses": []}, '"prompt" must hold text'),
        ({"prompt": "x", "responses": "y"}, '"responses" must be a list'),
        ({"prompt": "", "responses": ["y"]}, "the prompt has no tokens"),
        ({"prompt": "x " * 600, "responses": ["y"]}, "the prompt and a response take"),
    ],
)
def test_score_names_a_bad_line(capo, tiny_model, tmp_path, line, message):
    path = write_lines(tmp_path / "in", {"prompt": "x", "responses": ["y"]}, line)
    assert f"{path}, line 2: {message}" in capo("score", "--model", tiny_model("llama"), "--input", path, fails=True)


def test_generate_repeats_the_runs_own_predictions_and_blends(capo, finished_run, tmp_path):
    workdir = finished_run[0]
    path = write_lines(tmp_path / "in", *({"id": i.id, **i.inputs} for i in load_corpus("demo").splits["dev"][:6]))

    def texts(annotator):
        return [line["text"] for line in capo("generate", workdir, "--annotator", annotator, "--input", path)]

    stored = next(
        p for p in TrainedCell(workdir).record["predictions"] if (p["method"], p["annotator"]) == ("capo", "Ann2")
    )
    expected = [record["greedy"]["text"] for record in storage.read_records(workdir / stored["path"])]
    assert texts("Ann2") == expected == texts("Ann1=0,Ann2=3") != texts("Ann1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--annotator", "Ann3"], "Choose from: Ann1, Ann2"),
        (["--annotator", "Ann1=x"], "Cannot read 'Ann1=x'"),
        (["--annotator", "Ann1=0"], "are all 0"),
        (["--annotator", "Ann1", "--method", "few_shot"], "Choose from: sft, capo"),
        (["--annotator", "Ann1", "--cell", "1"], "There is no cell 1"),
    ],
)
def test_generate_refuses_what_the_run_does_not_have(capo, finished_run, tmp_path, arguments, message):
    path = write_lines(tmp_path / "in", {"review": "Fine."})
    assert message in capo("generate", finished_run[0], "--input", path, *arguments, fails=True)


def assert_export_gives_our_logprobs(capo, workdir, annotator, out, merge):
    import peft
    import transformers

    capo("export", workdir, "--annotator", annotator, "--out", out, *(["--merge"] if merge else []))
    is_adapter = (out / "adapter_config.json").exists()
    model = (peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM).from_pretrained(out)
    tokenizer, template = (
        transformers.AutoTokenizer.from_pretrained(out),
        storage.read_json(out / "prompt_template.json"),
    )
    trained, item = TrainedCell(workdir), load_corpus("demo").splits["dev"][0]
    group = ResponseGroup(trained.codec.prompt(item.inputs).ids, (trained.codec.response(item.annotations[0]).ids,))
    prompt = tokenizer(template["prompt"].format(**item.inputs)).input_ids
    response = [
        *tokenizer(template["response"].format(**item.annotations[0]._asdict())).input_ids,
        tokenizer.eos_token_id,
    ]
    [[ours]] = trained.backbone.runner(trained.adapter(annotator)).score([group])
    assert reference.response_logprob(model.eval(), prompt, response) == pytest.approx(ours, abs=1e-3)
    assert "model-labelled" in (out / "README.md").read_text()


@pytest.mark.parametrize(("annotator", "merge"), [("Ann1=0.7,Ann2=0.3", False), ("Ann1", True)])
def test_an_export_gives_our_logprobs(capo, finished_run, tmp_path, monkeypatch, annotator, merge):
    monkeypatch.setattr(export, "SHARD_BYTES", 60_000)
    assert_export_gives_our_logprobs(capo, finished_run[0], annotator, tmp_path / "out", merge)
    assert "already exists" in capo(
        "export", finished_run[0], "--annotator", "Ann1", "--out", tmp_path / "out", fails=True
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "rank", "merge"), [("gpt_neo", 4, False), ("gpt-neo-nano", 4, True), ("llama-nano", 0, False)]
)
def test_other_kinds_of_export_give_our_logprobs(capo, tiny_model, tmp_path, model, rank, merge):
    settings = {"lora.rank": rank, "data.annotators": "Ann1", "data.max_items": 6, "train.checkpoint_every": 99}
    capo(
        *support.run_arguments(model if "-" in model else tiny_model(model), **settings), "--workdir", tmp_path / "run"
    )
    assert_export_gives_our_logprobs(capo, tmp_path / "run", "Ann1", tmp_path / "out", merge)
