"""The Haiku models that are timed. `flax_models.py` has the same in Linen and NNX."""

import haiku as hk
import jax
import numpy as np

WIDTH, HEADS, VOCAB = 128, 4, 1000
MLP_SIZES = [300, 100, 10]
NAMES = ["mlp", "resnet50", "24 blocks", "240 blocks", "24 stacked", "240 stacked"]


class Block(hk.Module):
    def __call__(self, x):
        init = hk.initializers.VarianceScaling()
        h = hk.LayerNorm(-1, True, True)(x)
        x = x + hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=init)(h, h, h)
        h = hk.Linear(4 * WIDTH)(hk.LayerNorm(-1, True, True)(x))
        return x + hk.Linear(WIDTH)(jax.nn.gelu(h))


def example(name):
    if name in ("mlp", "resnet50"):
        return np.ones((8, 784) if name == "mlp" else (1, 224, 224, 3), np.float32)
    return np.zeros((2, 32), np.int32)


def haiku(name):
    def forward(x):
        if name == "mlp":
            return hk.nets.MLP(MLP_SIZES)(x)
        if name == "resnet50":
            return hk.nets.ResNet50(1000)(x, is_training=True)
        depth, x = int(name.split()[0]), hk.Embed(VOCAB, WIDTH)(x)
        if "stacked" in name:
            x = hk.layer_stack(depth)(lambda x: Block()(x))(x)
        else:
            x = hk.Sequential([Block() for _ in range(depth)])(x)
        return hk.Linear(VOCAB, name="head")(hk.LayerNorm(-1, True, True)(x))

    return hk.transform_with_state(forward)
