"""The Haiku models that are timed. `flax_models.py` has the same in Linen and NNX."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH, HEADS, VOCAB = 128, 4, 1000
MLP_SIZES = [300, 100, 10]
NAMES = ["mlp", "resnet50", "24 blocks", "240 blocks", "24 stacked", "240 stacked"]


class Block(hk.Module):
    def __call__(self, x):
        width = x.shape[-1]
        init = hk.initializers.VarianceScaling()
        h = hk.LayerNorm(-1, True, True)(x)
        x = x + hk.MultiHeadAttention(HEADS, width // HEADS, w_init=init)(h, h, h)
        h = hk.Linear(4 * width)(hk.LayerNorm(-1, True, True)(x))
        return x + hk.Linear(width)(jax.nn.gelu(h))


def unet(x):
    skips = []
    for channels in (32, 64, 128, 256):
        for _ in range(2):
            x = jax.nn.silu(hk.GroupNorm(8)(hk.Conv2D(channels, 3)(x)))
        skips.append(x)
        x = hk.max_pool(x, 2, 2, "SAME")
    for skip in reversed(skips):
        x = hk.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = jax.nn.silu(hk.Conv2D(skip.shape[-1], 3)(jnp.concatenate([x, skip], -1)))
    return hk.Conv2D(3, 1)(x)


def adamw_setting(index):
    return optax.adamw(1e-3 / (1 + index), b1=0.9 - index / 1000)


def example(name):
    shapes = {"mlp": (8, 784), "resnet50": (1, 224, 224, 3), "unet": (2, 64, 64, 3)}
    if name in shapes:
        return np.ones(shapes[name], np.float32)
    return np.zeros((2, 32), np.int32)


def haiku(name):
    def forward(x):
        if name == "mlp":
            return hk.nets.MLP(MLP_SIZES)(x)
        if name == "resnet50":
            return hk.nets.ResNet50(1000)(x, is_training=True)
        if name == "unet":
            return unet(x)
        depth, width = int(name.split()[0]), int(name.partition(" of ")[2] or WIDTH)
        x = hk.Embed(VOCAB, width)(x)
        if "stacked" in name:
            x = hk.layer_stack(depth)(lambda x: Block()(x))(x)
        else:
            x = hk.Sequential([Block() for _ in range(depth)])(x)
        return hk.Linear(VOCAB, name="head")(hk.LayerNorm(-1, True, True)(x))

    return hk.transform_with_state(forward)
