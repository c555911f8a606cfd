"""RoBERTa: a BERT with one segment, whose positions begin after the id of padding."""

from capo_jax.models.architecture import Architecture, require
from capo_jax.models.families.bert import Bert


class Roberta(Bert):
    PREFIX = "roberta."
    IGNORED = rf"{Bert.IGNORED}|(classifier|lm_head)\..*"
    FIRST_POSITION = 2
    SEGMENTS = 1

    @classmethod
    def read_config(cls, config: dict) -> Architecture:
        require(config, "pad_token_id", cls.FIRST_POSITION - 1)
        return super().read_config(config)
