"""A trained model as a folder that PEFT or transformers loads, with all that is needed to prompt it."""

import dataclasses
import json
import pathlib
import shutil
import tempfile

import jax
import jax.numpy as jnp

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import CapoError, RunError
from capo_jax.models import export
from capo_jax.use.trained import TrainedCell

_CARD = """\
---
library_name: {library}
base_model: {base}
tags: [capo, {method}]
---

# {method} model of an annotator

Trained by capo_jax to give the labels and explanations of {annotator} in the data set {dataset}.
Its outputs are model-labelled: they imitate that annotator, and are not their work. The terms of
the base model and of the data apply to it.

## Use

Run this in the model's folder, with your own texts in `inputs`.

```python
import json, re
import torch
from {library} import {loader}
from transformers import AutoTokenizer, GenerationConfig

inputs = {inputs}

with open("prompt_template.json", encoding="utf-8") as file:
    task = json.load(file)["task"]
item = re.sub(r"\\{{([^{{}}\\n]+)\\}}", lambda name: inputs[name[1]], task["template"])
prompt = task["instruction"] + "\\n\\n" + item + "\\n"
tokenizer = AutoTokenizer.from_pretrained(".")
{encode}
model = {loader}.from_pretrained(".", dtype=torch.float32)
{generate}
print(tokenizer.decode(response, skip_special_tokens=True, clean_up_tokenization_spaces=False))
```

## Prompt

{prompt}

{chat}In training, inputs were cut to fit {limit} tokens. A response has the form below and ends with EOS. Its labels
are {labels}.

{response}

`prompt_template.json` holds the task, and `capo_settings.json` the settings of the run.
"""
_ENCODE_PLAIN = (
    'encoded = tokenizer(prompt, split_special_tokens=True, return_token_type_ids=False, return_tensors="pt")'
)
_ENCODE_CHAT = """\
turn = [{"role": "user", "content": prompt.strip()}]
encoded = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""

_GENERATE = """\
output = model.generate(**encoded, generation_config=GenerationConfig.from_pretrained("."))
response = output[0, encoded["input_ids"].shape[1] :]"""
_GENERATE_CUED = """\
from safetensors.torch import load_file

# The prompt must end with the annotator's embedding.
cue = load_file("annotator.safetensors")["embedding"]
embeds = torch.cat([model.get_input_embeddings()(encoded["input_ids"]), cue[None]], dim=1)
given = {"inputs_embeds": embeds, "attention_mask": torch.ones(embeds.shape[:2], dtype=torch.long)}
response = model.generate(**given, generation_config=GenerationConfig.from_pretrained("."))[0]"""


def export_model(trained: TrainedCell, annotator: str, method: str, out: pathlib.Path, merge: bool = False) -> None:
    """Full tuning has no adapter, so it always gives a whole model. `out` appears whole or not at all."""
    trained.models(method)
    method = trained.named(method)
    backbone, policy = trained.backbone, trained.backbone.policy
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CapoError(f"{out} already exists and is not an empty folder. Choose another --out.")
    is_whole = merge or not policy.rank
    if not is_whole and backbone.source.preset is not None:
        raise CapoError(
            f"PEFT cannot load an adapter for the preset {backbone.source.name}, which has no files. Add --merge."
        )
    if not is_whole and backbone.source.adapter:
        raise CapoError(f"PEFT cannot load an adapter on top of the one in {backbone.source.name}. Add --merge.")
    adapter = trained.adapter(annotator, method)
    embedding, temperature = adapter.pop("embeddings", None), trained.temperature(annotator, method)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
            folder = pathlib.Path(scratch, "export")
            folder.mkdir()
            if is_whole:
                params = jax.jit(policy.merged, donate_argnums=0)(
                    backbone.load(jnp.float32) if policy.rank else {}, adapter
                )
                params |= export.tempered_norm(policy.model, params, temperature)
                tokenizer = trained.codec.tokenizer
                ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
                export.write_model(policy.model, params, backbone.source.config | ids, folder)
            else:
                norm = temperature != 1 and export.tempered_norm(policy.model, backbone.load(jnp.float32), temperature)
                export.write_peft_adapter(policy, adapter, backbone.source.name, folder, backbone.source.commit, norm)
            if embedding is not None:
                export.write_embedding(policy.model, embedding, folder)
                log.warning("The prompt must end with the embedding in annotator.safetensors. README.md shows how.")
            _describe(trained, annotator, method, is_whole, embedding is not None, folder)
            if out.exists():  # It may be the current directory, so it is filled and not replaced.
                for path in folder.iterdir():
                    shutil.move(path, out)
            else:
                folder.rename(out)
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror or error}.") from error


def _describe(
    trained: TrainedCell, annotator: str, method: str, is_whole: bool, is_cued: bool, folder: pathlib.Path
) -> None:
    task, config, codec = trained.task, trained.config, trained.codec
    prompt = task.prompt({}).strip() if codec.chat_template else task.prompt({})
    response = task.response("{label}", "{explanation}" if task.needs_explanation else "")
    codec.save_tokenizer(folder)
    export.write_generation_config(codec.eos, codec.max_response_tokens, folder)
    template = {"prompt": prompt, "response": response, "chat_template": codec.chat_template}
    storage.write_json(folder / "prompt_template.json", template | {"task": dataclasses.asdict(task)})
    settings = trained.settings_of(method) | {"model.chat_template": codec.chat_template}
    storage.write_json(folder / "capo_settings.json", {"settings": settings})
    card = _CARD.format(
        library="transformers" if is_whole else "peft",
        base=json.dumps(config.model.name),
        method=method,
        annotator=_code(annotator),
        dataset=_code(config.data.source),
        loader="AutoModelForCausalLM" if is_whole else "AutoPeftModelForCausalLM",
        inputs=repr(dict.fromkeys(task.input_names, "...")),
        encode=_ENCODE_CHAT if codec.chat_template else _ENCODE_PLAIN,
        generate=_GENERATE_CUED if is_cued else _GENERATE,
        limit=codec.max_prompt_tokens,
        prompt=_block(prompt),
        chat="Give it as the user's turn of the tokenizer's chat template. " if codec.chat_template else "",
        labels=", ".join(map(_code, task.labels)),
        response=_block(response),
    )
    storage.write_text(folder / "README.md", card)


def _block(text: str) -> str:
    fence = "`" * max(3, text.count("`") + 1)
    return f"{fence}text\n{text.rstrip()}\n{fence}"


def _code(text: str) -> str:
    """A Markdown code span, in which markup stays text."""
    fence = "`" * (text.count("`") + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
