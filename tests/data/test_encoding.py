import copy

import pytest
from tokenizers import processors

from capo_jax.data import demo
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.encoding import Codec
from capo_jax.data.public import DATA_SETS
from capo_jax.errors import CapoError
from capo_jax.models.tokenizer import load_tokenizer
from tests.data import tokenizing

TASK = DATA_SETS["paraphrase"].task
INPUTS = {"Question1": "Why?", "Question2": "How come?"}
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/gpt-neo-125m", "EleutherAI/pythia-14m"]


@pytest.mark.parametrize("name", [None, *(pytest.param(name, marks=pytest.mark.full) for name in REAL)])
def test_a_response_decodes_to_its_text_and_one_eos(name, tokenizer):
    codec = Codec(load_tokenizer(name) if name else tokenizer, TASK)
    explanation = f"Écrit {codec.tokenizer.eos_token} {{x}} 日本"
    for label in TASK.labels:
        response = codec.response(Annotation("Ann1", label, explanation))
        assert response.ids.index(codec.eos) == len(response.ids) - 1
        assert codec.text(response.ids[:-1]) == f"Label: {label}\nExplanation: {explanation}"
        assert response.ids[: response.label_length] == codec.label(label)
    assert codec.text(codec.prompt(INPUTS).ids) == TASK.prompt(INPUTS)


def test_an_id_that_only_pads_the_models_vocabulary_has_no_text(tokenizer):
    codec = Codec(tokenizer, TASK)
    assert codec.text([*codec.plain("Why"), len(tokenizer) + 5]) == "Why"


@pytest.mark.parametrize("chat_template", [False, True])
@pytest.mark.parametrize("question", ["Why?", "Is <s> a token?"])
def test_a_prompt_has_one_bos(tokenizer, chat_template, question):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.chat_template = "{{ bos_token }}User: {{ messages[0].content }}\nAssistant:"
    codec, inputs = Codec(tokenizer, TASK, chat_template), INPUTS | {"Question1": question}
    ids = codec.prompt(inputs).ids
    assert ids[0] == bos
    assert bos not in ids[1:] + codec.response(Annotation("Ann1", "5", "x")).ids
    assert codec.text(ids).removeprefix("<s>") == codec.prompt_text(inputs).removeprefix("<s>")
    assert codec.text(ids).endswith("Assistant:") == chat_template


def test_cuts_keep_the_template_and_the_label(tokenizer):
    codec = Codec(tokenizer, demo.TASK, max_prompt_tokens=48, max_response_tokens=16)
    prompt = codec.prompt({"review": "The soup was good. " * 100})
    assert prompt.cut
    assert 44 <= len(prompt.ids) <= 48
    assert codec.text(prompt.ids).startswith(demo.TASK.instruction)
    assert codec.text(prompt.ids).endswith("\n")
    response = codec.response(Annotation("Ann1", "neutral", "very " * 100))
    assert (response.cut, len(response.ids)) == (True, 16)
    assert codec.text(response.ids).startswith("Label: neutral\n")


@pytest.mark.parametrize("room", [-1, 0, 1])
def test_only_a_whole_response_ends_with_eos(tokenizer, room):
    annotation = Annotation("Ann1", "neutral", "The soup was good.")
    text = tuple(tokenizer("Label: neutral\nExplanation: The soup was good.").input_ids)
    codec = Codec(tokenizer, demo.TASK, max_response_tokens=len(text) + room)
    response = codec.response(annotation)
    assert response.ids == {-1: text[:-1], 0: text, 1: (*text, codec.eos)}[room]
    assert (response.text_ids, response.cut) == (text[:-1] if room < 0 else text, room < 1)
    (shown,) = codec.as_cut(Item("", {"review": "Soup."}, (annotation,))).annotations
    assert shown.explanation == ("The soup was good" if room < 0 else "The soup was good.")


def test_impossible_limits_are_refused(tokenizer):
    with pytest.raises(CapoError, match="a label and EOS need"):
        Codec(tokenizer, TASK, max_response_tokens=3)
    with pytest.raises(CapoError, match="no room for an item"):
        Codec(tokenizer, TASK, max_prompt_tokens=5).prompt(INPUTS)
    with pytest.raises(CapoError, match="no chat template"):
        Codec(tokenizer, TASK, chat_template=True)


@pytest.mark.parametrize("prepends", [False, True])
def test_nothing_comes_between_prompt_and_response(prepends, tmp_path):
    tokenizer = tokenizing.sentencepiece(prepends)
    codec, annotation = Codec(tokenizer, TASK), Annotation("Ann1", "-5", "Lax.")
    joined = tokenizer(TASK.prompt(INPUTS) + TASK.response("-5", "Lax.")).input_ids
    assert [*codec.prompt(INPUTS).ids, *codec.response(annotation).ids] == joined
    assert codec.mends == ["no EOS after the prompt", "no space before the response"]
    codec.save_tokenizer(tmp_path)
    assert tuple(load_tokenizer(str(tmp_path))(TASK.prompt(INPUTS)).input_ids) == codec.prompt(INPUTS).ids


def test_a_chat_template_gets_the_same_date_every_day_and_everywhere(tmp_path):
    codec = Codec(tokenizing.sentencepiece(), TASK, chat_template=True)
    assert codec.prompt_text(INPUTS).startswith("<s>Today is 26 July 2024, or 26 Jul 2024.\nUser: Are")
    codec.save_tokenizer(tmp_path)
    turn = [{"role": "user", "content": TASK.prompt(INPUTS).strip()}]
    theirs = load_tokenizer(str(tmp_path)).apply_chat_template(turn, add_generation_prompt=True, return_dict=True)
    assert tuple(theirs.input_ids) == codec.prompt(INPUTS).ids
