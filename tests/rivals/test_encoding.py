"""A fine-tuned encoder reads a block's texts packed into rows."""

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.models import axes, embedder
from capo_jax.models.sources import ENCODERS, Source
from capo_jax.models.weights import load_weights
from capo_jax.rivals import blocks
from capo_jax.rivals.classifier import Classifier, Head
from third_party import transformers_reference as reference

TEXTS = ["Good.", "The plot was slow and far too long for me.", "Bad.", "A fine film.", "No."]


def test_packed_texts_get_the_vectors_that_transformers_gives_each_alone(tiny_model):
    source = Source(str(tiny_model("bert")))
    model, mesh = source.build(ENCODERS), jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1, 1)), axes.MESH_AXES)
    encoded = embedder.tokenize(source.load_tokenizer(), TEXTS, 48)
    items = [Item(text, {"text": text}, (Annotation("P", "a", ""),)) for text in TEXTS]
    tokens = embedder.padded(encoded, len(TEXTS), max(map(len, encoded)))
    table = blocks.tabulate(Task("", "{text}", ("a", "b")), items, blocks.Panel(("P",), {}), *tokens)
    classifier = Classifier(Head(4, 2), model.arch.width, encoder=model)
    assert classifier.cut(table, 4)[0].inputs.shape[1] < 4

    weights = {
        "head": classifier.initial_head(0, jnp.zeros(2)),
        "encoder": load_weights(source, model, jnp.float32, mesh),
    }
    ours = classifier.read(jax.tree.map(lambda w: w[None], weights), table, 4, mesh).vectors_NF / model.arch.width**0.5
    np.testing.assert_allclose(ours, reference.sentence_embeddings(tiny_model("bert"), TEXTS), atol=1e-5)
