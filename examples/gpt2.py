"""Restores Hugging Face's `distilbert/distilgpt2` into a stacked GPT-2 in plain Haiku.

Usage: python examples/gpt2.py ["A prompt"]. It needs the `hub` extra, and downloads 350 MB.
"""

import sys

import haiku as hk
import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import haiku_aux as hka

REPOSITORY = "distilbert/distilgpt2"
WIDTH, HEADS, DEPTH, POSITIONS, VOCAB = 768, 12, 6, 1024, 50257


def norm(name, x):
    return hk.LayerNorm(-1, True, True, name=name)(x)


def block(x):
    causal = np.tri(x.shape[-2], dtype=bool)[None, None]
    init = hk.initializers.VarianceScaling()
    h = norm("ln_1", x)
    x += hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=init, name="attn")(h, h, h, causal)
    h = jax.nn.gelu(hk.Linear(4 * WIDTH, name="c_fc")(norm("ln_2", x)))
    return x + hk.Linear(WIDTH, name="c_proj")(h)


@hk.without_apply_rng
@hk.transform
def model(tokens):
    """The logits of each next token."""
    words = hk.Embed(VOCAB, WIDTH, name="wte")
    x = words(tokens) + hk.Embed(POSITIONS, WIDTH, name="wpe")(np.arange(tokens.shape[-1]))
    x = hk.layer_stack(DEPTH, name="h")(block)(x)
    return norm("ln_f", x) @ words.embeddings.T


QKV = ("h/attn/query", "h/attn/key", "h/attn/value")
RULES = {
    "transformer.wte.weight": "wte/embeddings",
    "transformer.wpe.weight": "wpe/embeddings",
    "transformer.h.{i}.ln_{n}.weight": "h/ln_{n}/scale",
    "transformer.h.{i}.ln_{n}.bias": "h/ln_{n}/offset",
    "transformer.h.{i}.attn.c_attn.weight": [f"{module}/w" for module in QKV],
    "transformer.h.{i}.attn.c_attn.bias": [f"{module}/b" for module in QKV],
    "transformer.h.{i}.attn.c_proj.weight": "h/attn/linear/w",
    "transformer.h.{i}.attn.c_proj.bias": "h/attn/linear/b",
    "transformer.h.{i}.mlp.{layer}.weight": "h/{layer}/w",
    "transformer.h.{i}.mlp.{layer}.bias": "h/{layer}/b",
    "transformer.ln_f.weight": "ln_f/scale",
    "transformer.ln_f.bias": "ln_f/offset",
}

aux = hka.describe(model, np.zeros((1, 1), np.int32))
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def restore():
    # Unlike most of PyTorch's, GPT-2's matrices lie as [in, out]. `attn.bias` is its causal mask.
    path = hf_hub_download(REPOSITORY, "model.safetensors")
    return hka.restore(path, aux, rename=RULES, layout="haiku", unused="*.attn.bias")


@jax.jit
def sample(params, key, tokens, position):
    """One of the 20 likeliest tokens to follow `position`."""
    logits, candidates = jax.lax.top_k(model.apply(params, tokens[None])[0, position], 20)
    return candidates[jax.random.categorical(key, logits / 0.7)]


def continue_text(params, prompt, length=40):
    known = tokenizer.encode(prompt).ids
    tokens = np.array(known + [0] * length)
    for position in range(len(known), len(tokens)):
        tokens[position] = sample(params, jax.random.key(position), tokens, position - 1)
    return tokenizer.decode(tokens.tolist())


if __name__ == "__main__":
    loaded = restore()
    print(loaded, end="\n\n")
    prompt = (
        sys.argv[1]
        if len(sys.argv) > 1
        else "The capital of France is Paris, and the capital of Germany is"
    )
    print(continue_text(loaded.params, prompt))
