"""The model families, by the `model_type` of their config.json. Each is one file, and one entry here."""

from capo_jax.models.families.bert import Bert
from capo_jax.models.families.gemma3 import Gemma3, Gemma3WithVision
from capo_jax.models.families.gpt_neo import GPTNeo
from capo_jax.models.families.gpt_neox import GPTNeoX
from capo_jax.models.families.llama import Llama
from capo_jax.models.families.mistral import Mistral
from capo_jax.models.families.qwen2 import Qwen2
from capo_jax.models.families.qwen3 import Qwen3
from capo_jax.models.families.roberta import Roberta
from capo_jax.models.transformer import Transformer

DECODERS: dict[str, type[Transformer]] = {
    "llama": Llama,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3WithVision,
    "gpt_neo": GPTNeo,
    "gpt_neox": GPTNeoX,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
ENCODERS: dict[str, type[Transformer]] = {"bert": Bert, "roberta": Roberta}
