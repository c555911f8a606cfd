"""Chat templates: whether a model gets its own, and how it is made to give one prompt that the label can follow."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

_PLACEHOLDER = "\0"
_DATE = datetime.datetime(2024, 7, 26)  # Some templates would otherwise put today's date in every prompt.
_SET_DATE = "{% set date_string = '26 Jul 2024' %}"  # As Llama 3's template takes it.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NO_THINKING = "{% set enable_thinking = false %}"  # As Qwen3's template takes it.
_OPEN_THOUGHT = re.compile(r"<(think|thinking|thought|reasoning)>\s*\Z")


def uses_template(setting: bool | str, tokenizer: Any, model_config: Mapping[str, Any]) -> bool:
    """Resolves `model.chat_template`, which is True, False or "auto". `model_config` is the model's config.json.

    A base model may ship a template too, as Qwen2.5's does. It was not taught to stop at the token that ends the
    assistant's turn, so that token is no EOS of its tokenizer or its config.
    """
    if isinstance(setting, bool):
        return setting
    if not tokenizer.chat_template:
        return False
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
    after_answer = tokenizer.apply_chat_template(turns, tokenize=False).partition(_PLACEHOLDER)[2]
    ends = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special and str(token) in after_answer}
    stops = model_config.get("eos_token_id")
    return not ends or not ends.isdisjoint([tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])])


def frame(tokenizer: Any, template: str) -> list[str]:
    """What `template` puts before and after a user's turn. It supplies the BOS, if any."""
    turn = [{"role": "user", "content": _PLACEHOLDER}]
    text = tokenizer.apply_chat_template(turn, chat_template=template, tokenize=False, add_generation_prompt=True)
    return text.split(_PLACEHOLDER)


def fixed_template(tokenizer: Any) -> str:
    """The tokenizer's, with one date for every day, and with any thought closed before the answer."""
    template = _dated(tokenizer.get_chat_template())
    if "enable_thinking" in template:
        template = _NO_THINKING + template
    if opened := _OPEN_THOUGHT.search(frame(tokenizer, template)[-1]):
        closing = repr(f"\n</{opened[1]}>\n\n")
        # Jinja drops a template's last line break, which would no longer be its last.
        template = template.removesuffix("\n") + "{% if add_generation_prompt %}{{ " + closing + " }}{% endif %}"
    return template


def mends(tokenizer: Any) -> dict[str, bool]:
    """In which ways `fixed_template` gives another prompt than the tokenizer's own does when it is given a date."""
    own = tokenizer.get_chat_template()
    given, dated, fixed = (frame(tokenizer, each) for each in (_SET_DATE + own, _dated(own), fixed_template(tokenizer)))
    return {
        "a fixed date in its chat template": given != dated,
        "a closed thought in its chat template": dated != fixed,
    }


def _dated(template: str) -> str:
    opening = _SET_DATE if "date_string" in template else ""
    return opening + _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), template)
