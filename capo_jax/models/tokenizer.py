"""A model's own tokenizer, or a small one trained on the corpus for a preset."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from capo_jax import storage
from capo_jax.errors import CapoError

_EOS = "<|endoftext|>"


def load_tokenizer(name: str, revision: str = "") -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            os.path.expanduser(name), revision=revision or None, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise CapoError(f"Cannot load the tokenizer of {name}: {str(error).splitlines()[0]}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes of a folder without one.
        raise CapoError(f"{name} has no tokenizer files.")
    return tokenizer


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Any:
    """Byte-level BPE, so any text can be encoded. The same texts always give the same tokenizer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_EOS], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_EOS)


@functools.lru_cache(8)
def fingerprint(tokenizer: Any) -> str:
    return storage.digest([tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id, tokenizer.chat_template])
