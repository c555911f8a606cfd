"""Which models get their chat template, and that the label never stands inside a thought."""

import copy

import pytest

import capo_jax
from capo_jax.data import chat, demo
from capo_jax.data.encoding import Codec
from capo_jax.errors import CapoError
from capo_jax.models.tokenizer import load_tokenizer
from capo_jax.settings.config import flatten, make_config, parse_override

KEY, INPUTS = "model.chat_template", {"review": "Soup."}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"


def with_template(tokenizer, opening="", ending=""):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = TURNS + "{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}" + ending
    return tokenizer


def test_auto_gives_the_template_to_a_model_that_stops_where_a_turn_ends(tokenizer):
    assert chat.uses_template("auto", tokenizer, {}) is False
    own = with_template(tokenizer)
    assert chat.uses_template("auto", own, {"eos_token_id": own.eos_token_id}) is False  # As Qwen2.5's base.
    assert chat.uses_template(True, own, {}) is True
    assert chat.uses_template("auto", own, {"eos_token_id": [0, own.convert_tokens_to_ids("<|end|>")]}) is True
    own.eos_token = "<|end|>"
    assert chat.uses_template("auto", own, {}) is True
    assert chat.uses_template(False, own, {}) is False
    own.chat_template = own.chat_template.replace("<|end|>", "\n")  # Nothing says that this is a base model.
    assert chat.uses_template("auto", own, {}) is True


@pytest.mark.parametrize(
    ("given", "value"),
    [(True, True), ("true", True), ("True", True), (False, False), ("false", False), ("auto", "auto")],
)
def test_the_key_takes_auto_true_and_false(given, value):
    config = capo_jax.default_config()
    assert config[KEY] == "auto"
    config.model.chat_template = given
    assert make_config(flatten(config))[KEY] == parse_override(KEY, str(given)) == value


def test_the_key_takes_nothing_else():
    with pytest.raises(CapoError, match="must be auto, true or false, not 'chatml'"):
        parse_override(KEY, "chatml")


@pytest.mark.parametrize(
    ("opening", "ending"),
    [
        ("<think>\n", ""),
        ("", "{{ '<think>\\n' }}\n"),
        ("{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", ""),
    ],
)
def test_a_thought_is_closed_before_the_label_in_exports_too(tokenizer, opening, ending, tmp_path):
    codec = Codec(with_template(tokenizer, opening, ending), demo.TASK, chat_template=True)
    ids = codec.prompt(INPUTS).ids
    assert codec.text(ids).endswith("Soup.<|end|>[assistant]<think>\n\n</think>\n\n")
    assert codec.mends == ["a closed thought in its chat template"]
    codec.save_tokenizer(tmp_path)
    exported, turn = load_tokenizer(str(tmp_path)), [{"role": "user", "content": demo.TASK.prompt(INPUTS).strip()}]
    assert tuple(exported.apply_chat_template(turn, add_generation_prompt=True, return_dict=True).input_ids) == ids
    assert Codec(exported, demo.TASK, chat_template=True).prompt(INPUTS).ids == ids


def test_an_export_has_no_template_that_it_was_not_trained_with(tokenizer, tmp_path):
    with_template(tokenizer).save_pretrained(tmp_path / "base")
    Codec(load_tokenizer(str(tmp_path / "base")), demo.TASK).save_tokenizer(tmp_path / "export")
    assert load_tokenizer(str(tmp_path / "export")).chat_template is None
