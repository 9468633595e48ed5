"""Three models with random weights, for `benchmarks/resident.py`. Needs PyTorch, Transformers, JAX and Flax.

With SMALL=1 they are small enough for a CPU. `python models.py NAME` writes a model's weights to $WEIGHTS, and
`python models.py NAME JOBS` is the hand-written loop.
"""

import functools
import hashlib
import json
import os
import sys
import time
from pathlib import Path

IS_SMALL = bool(os.environ.get("SMALL"))
DEVICE = "cpu" if IS_SMALL else "cuda"
WEIGHTS = Path(os.environ["WEIGHTS"])


class Protein:
    """ESM-2 with 650 million parameters, not compiled. A job scores 128 sequences of 300 residues."""

    def __init__(self):
        from transformers import EsmForMaskedLM

        self._network = EsmForMaskedLM.from_pretrained(WEIGHTS / "protein").to(DEVICE).eval()

    @staticmethod
    def write_weights():
        import torch
        from transformers import EsmConfig, EsmForMaskedLM

        width, layers = (40, 1) if IS_SMALL else (1280, 33)
        shape = EsmConfig(
            vocab_size=33,
            pad_token_id=1,
            mask_token_id=32,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=20,
            position_embedding_type="rotary",
        )
        with torch.device(DEVICE):
            EsmForMaskedLM(shape).save_pretrained(WEIGHTS / "protein")

    def predict(self, seed):
        import torch

        sequences = torch.randint(4, 24, (128, 300), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
        with torch.inference_mode():
            return torch.cat([self._network(batch).logits for batch in sequences.split(16)]).cpu().numpy()


class Images:
    """ViT-B/16 in bfloat16 under `torch.compile`. A job embeds 80 batches of 128 images."""

    def __init__(self):
        import torch
        from transformers import ViTModel

        network = ViTModel.from_pretrained(WEIGHTS / "images").to(DEVICE, torch.bfloat16).eval()
        self._network = torch.compile(network)

    @staticmethod
    def write_weights():
        from transformers import ViTConfig, ViTModel

        small = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
        ViTModel(ViTConfig(**(small if IS_SMALL else {}))).save_pretrained(WEIGHTS / "images")

    def predict(self, seed):
        import torch

        batches, batch_size = (2, 2) if IS_SMALL else (80, 128)
        generator = torch.Generator(DEVICE).manual_seed(seed)
        embeddings = []
        with torch.no_grad():
            for _ in range(batches):
                images = torch.randn(batch_size, 3, 224, 224, generator=generator, device=DEVICE, dtype=torch.bfloat16)
                embeddings.append(self._network(images).pooler_output)
        return torch.cat(embeddings).float().cpu().numpy()


class Tokens:
    """A Flax transformer with 24 layers of 1,024 under `jax.jit`. A job runs 24 batches of 16 times 384 tokens."""

    def __init__(self):
        import flax.serialization
        import jax

        assert IS_SMALL or jax.default_backend() == "gpu"
        self._weights = jax.device_put(flax.serialization.msgpack_restore((WEIGHTS / "tokens").read_bytes()))
        self._apply = jax.jit(self._network().apply)

    @staticmethod
    def _network():
        from flax import linen

        width, layers = (32, 1) if IS_SMALL else (1024, 24)

        class Transformer(linen.Module):
            @linen.compact
            def __call__(self, tokens):
                state = linen.Embed(33, width)(tokens)
                for _ in range(layers):
                    state += linen.MultiHeadDotProductAttention(num_heads=16)(linen.LayerNorm()(state))
                    hidden = linen.gelu(linen.Dense(4 * width)(linen.LayerNorm()(state)))
                    state += linen.Dense(width)(hidden)
                return linen.Dense(33)(linen.LayerNorm()(state))

        return Transformer()

    @classmethod
    def write_weights(cls):
        import flax.serialization
        import jax
        import numpy

        shapes = jax.eval_shape(cls._network().init, jax.random.key(0), numpy.zeros((1, 1), "int32"))
        random = numpy.random.default_rng(0)
        weights = jax.tree.map(lambda leaf: 0.02 * random.standard_normal(leaf.shape, "float32"), shapes)
        (WEIGHTS / "tokens").write_bytes(flax.serialization.msgpack_serialize(weights))

    def predict(self, seed):
        import numpy

        batches = numpy.random.default_rng(seed).integers(4, 24, (1 if IS_SMALL else 24, 16, 384), "int32")
        return numpy.stack([self._apply(self._weights, batch) for batch in batches])


MODELS = {"protein": Protein, "images": Images, "tokens": Tokens}


@functools.cache
def load(name):
    return MODELS[name]()


def write_result(model, index, output):
    """Each input is used three times, which shows whether a way of running gives the same result twice."""
    digest = hashlib.sha256(model.predict(index // 3).tobytes()).hexdigest()
    Path(output).write_text(json.dumps({"digest": digest, "ended": time.time(), "pid": os.getpid()}))


if __name__ == "__main__":
    name, *jobs = sys.argv[1:]
    if not jobs:
        MODELS[name].write_weights()
    for index in range(int(jobs[0]) if jobs else 0):
        write_result(load(name), index, f"out/{index}")
