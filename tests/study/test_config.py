import pytest

import capo_jax
from capo_jax import cli
from capo_jax.methods.backbone import family_of, find_source, presets
from capo_jax.methods.table import METHODS
from capo_jax.settings import config as configs
from capo_jax.sweeps.sweeps import plan_sweep


@pytest.mark.parametrize("name", configs.shipped_configs())
def test_every_shipped_config_is_valid_and_names_known_models(name, tmp_path):
    workdir = plan_sweep(configs.read_config_file(name), {}, tmp_path)
    decoders = [cell for cell in workdir.cells if any(METHODS[m].answers for m in cell.settings["methods"])]
    assert {cell.settings["model.name"] for cell in decoders} <= {*presets().PRESETS, *presets().SHAPES}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-135m", 134_515_008),
        ("llama-7b", 6_738_415_616),
        ("llama-8b", 8_030_261_248),
        ("llama-70b", 70_553_706_496),
        ("gpt-neo-125m", 125_198_592),
        ("gpt-neo-2.7b", 2_651_307_520),
        ("pythia-410m", 405_334_016),
        ("pythia-12b", 11_846_072_320),
        ("qwen2.5-0.5b", 494_032_768),
        ("qwen2.5-14b", 14_770_033_664),
        ("qwen3-8b", 8_190_735_360),
        ("mistral-7b", 7_241_732_096),
        ("gemma-3-270m", 268_098_176),
        *(
            pytest.param(name, size, marks=pytest.mark.full)  # From 4B up, without the vision tower.
            for name, size in [
                ("gemma-3-1b", 999_885_952),
                ("gemma-3-4b", 3_880_263_168),
                ("gemma-3-12b", 11_766_034_176),
                ("gemma-3-27b", 27_009_346_304),
            ]
        ),
    ],
)
def test_presets_have_the_published_sizes(name, parameters):
    from capo_jax.models.transformer import count_parameters, declare

    assert count_parameters(declare(find_source(name).build())) == parameters


def test_families_are_pretraining_series():
    names = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "meta-llama/Llama-2-7b-hf", "EleutherAI/gpt-neo-125m", "llama-nano"]
    assert [family_of(name) for name in names] == ["SmolLM2-Instruct", "Llama 2", "GPT-Neo", "llama (from scratch)"]


@pytest.mark.parametrize(
    ("config", "family"), [("scale_pythia", "Pythia"), ("scale_qwen", "Qwen2.5"), ("scale_gemma", "Gemma 3")]
)
def test_a_ladder_is_one_family(config, family):
    cells = configs.read_config_file(config).cells
    assert {family_of(cell["model.name"]) for cell in cells} == {family}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("methods", "sft,capo", ("sft", "capo")),
        ("methods", "('sft',)", ("sft",)),
        ("methods", '["sft", "capo"]', ("sft", "capo")),
        ("methods", "[sft, capo]", ("sft", "capo")),
        ("data.annotators", "007,1.0", ("007", "1.0")),
        ("model.name", "1e3", "1e3"),
        ("capo.beta", "1", 1.0),
        ("model.remat", "true", True),
        ("data.max_items", "None", 0),
    ],
)
def test_overrides_take_the_type_of_their_key(key, text, value):
    parsed = configs.parse_override(key, text)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("capo.betta=1", "Did you mean 'capo.beta'?"),
        ("capo.beta=-1", "capo.beta must be above 0"),
        ("capo.beta=1e999", "capo.beta must be above 0"),
        ("capo.beta=high", "capo.beta must be a number"),
        ("capo.loss=pairwse", "Did you mean 'pairwise'?"),
        ("lora.rank=1.5", "lora.rank must be a whole number"),
        ("methods=sft,dpo", "'dpo'"),
        ("batch.row_length=64", "a row must hold a prompt and two responses"),
        ("data.fold=2", "Folds count from 0"),
        ("data.source=demos", "Did you mean 'demo'?"),
        ("data.annotators=Ann5", "Choose from: Ann1, Ann2, Ann3, Ann4"),
        ("model.name=llama-tinny", "Did you mean 'llama-tiny'?"),
        ("mesh.tensor=2", "that do: (1, 1, 1)"),
    ],
)
def test_a_mistake_gets_one_message_before_any_model_loads(flag, message, tmp_path, capsys):
    assert cli.main(["run", "--config", "smoke", f"--config.{flag}", "--workdir", str(tmp_path)]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert (output.err.count("\n"), output.out) == (1, "")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.capo.betta = 1", r"mine\.py, line 4: .*betta"),
        ("config.seed = 'x'", r"mine\.py, line 4: .*seed"),
        ("config = {'capo': {'bet': 1}}", r"mine\.py: Unknown config key 'capo\.bet'"),
        ("config.seed = (", r"mine\.py"),
    ],
)
def test_a_mistake_in_a_config_file_names_its_place(body, message, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        f"import capo_jax\ndef get_config():\n  config = capo_jax.default_config()\n  {body}\n  return config"
    )
    with pytest.raises(capo_jax.CapoError, match=message):
        capo_jax.load_config(str(path))
