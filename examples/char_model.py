"""A character transformer in plain Haiku, and text for it. It knows nothing of haiku_aux."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH, HEADS, DEPTH, CONTEXT, VOCAB = 64, 4, 2, 32, 128


class Block(hk.Module):
    def __call__(self, x):
        init = hk.initializers.VarianceScaling()
        causal = np.tri(CONTEXT, dtype=bool)[None, None]
        h = hk.LayerNorm(-1, True, True)(x)
        attention = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=init, name="attention")
        x = x + attention(h, h, h, mask=causal)
        h = hk.Linear(4 * WIDTH, name="up")(hk.LayerNorm(-1, True, True)(x))
        return x + hk.Linear(WIDTH, name="down")(jax.nn.gelu(h))


def forward(text):
    """The loss of predicting each next character."""
    x = hk.Embed(VOCAB, WIDTH, name="characters")(text[:, :-1])
    x += hk.Embed(CONTEXT, WIDTH, name="positions")(jnp.arange(CONTEXT))
    x = hk.layer_stack(DEPTH, name="stack")(lambda x: Block()(x))(x)
    logits = hk.Linear(VOCAB, name="head")(hk.LayerNorm(-1, True, True)(x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def batches(text, count, size=32):
    """Random windows of a text, as [count, size, CONTEXT + 1] character codes."""
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(len(codes) - CONTEXT, size=(count, size, 1))
    return codes[starts + np.arange(CONTEXT + 1)]
