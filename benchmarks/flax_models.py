"""The models of `models.py` in Flax, with logical axis names on their kernels."""

import jax
from flax import linen as nn
from flax import nnx

from benchmarks.models import HEADS, MLP_SIZES, VOCAB, WIDTH


def named(api, *axes):
    options = {"eager_sharding": False} if api is nnx else {}
    return {
        "kernel_init": api.with_partitioning(jax.nn.initializers.lecun_normal(), axes, **options)
    }


def dense(size):
    return nn.Dense(size, **named(nn, "in", "out"))


def bottlenecks():
    """Input channels, inner channels and stride of each block of ResNet50."""
    channels = 64
    for group, count in enumerate([3, 4, 6, 3]):
        for index in range(count):
            yield channels, 64 << group, 2 if group and not index else 1
            channels = 256 << group


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadAttention(HEADS, **named(nn, "in", "heads", "out"))(nn.LayerNorm()(x))
        return x + dense(WIDTH)(nn.gelu(dense(4 * WIDTH)(nn.LayerNorm()(x)))), None


def linen_resnet(x):
    def conv(x, size, kernel, stride=1):
        x = nn.Conv(
            size, (kernel, kernel), stride, use_bias=False, **named(nn, None, None, "in", "out")
        )(x)
        return nn.BatchNorm(use_running_average=False)(x)

    x = nn.max_pool(nn.relu(conv(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
    for channels, inner, stride in bottlenecks():
        y = conv(nn.relu(conv(nn.relu(conv(x, inner, 1)), inner, 3, stride)), 4 * inner, 1)
        x = nn.relu(y + (x if channels == 4 * inner else conv(x, 4 * inner, 1, stride)))
    return dense(1000)(x.mean((1, 2)))


class Linen(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        if self.kind == "mlp":
            for size in MLP_SIZES:
                x = nn.relu(dense(size)(x))
            return x
        if self.kind == "resnet50":
            return linen_resnet(x)
        depth, x = int(self.kind.split()[0]), nn.Embed(VOCAB, WIDTH)(x)
        if "stacked" in self.kind:
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            metadata = {nn.PARTITION_NAME: "layers"}
            x, _ = nn.scan(LinenBlock, length=depth, metadata_params=metadata, **options)()(x, None)
        else:
            for _ in range(depth):
                x, _ = LinenBlock()(x)
        return dense(VOCAB)(nn.LayerNorm()(x))


def nnx_model(kind):
    """The layers alone: NNX needs no forward pass to know its parameters."""
    rngs = nnx.Rngs(0)

    def linear(inputs, outputs, rngs=rngs):
        return nnx.Linear(inputs, outputs, rngs=rngs, **named(nnx, "in", "out"))

    def conv(inputs, outputs, kernel):
        names = named(nnx, None, None, "in", "out")
        layer = nnx.Conv(inputs, outputs, (kernel, kernel), use_bias=False, rngs=rngs, **names)
        return [layer, nnx.BatchNorm(outputs, rngs=rngs)]

    def block(rngs):
        attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, rngs=rngs, **named(nnx, "in", "heads", "out")
        )
        norms = [nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)]
        return nnx.List(
            [attention, *norms, linear(WIDTH, 4 * WIDTH, rngs), linear(4 * WIDTH, WIDTH, rngs)]
        )

    if kind == "mlp":
        return nnx.List(map(linear, [784, *MLP_SIZES], MLP_SIZES))
    if kind == "resnet50":
        layers = conv(3, 64, 7)
        for channels, inner, _ in bottlenecks():
            layers += conv(channels, inner, 1) + conv(inner, inner, 3) + conv(inner, 4 * inner, 1)
            layers += [] if channels == 4 * inner else conv(channels, 4 * inner, 1)
        return nnx.List([*layers, linear(2048, 1000)])
    depth = int(kind.split()[0])
    if "stacked" in kind:
        stack = nnx.vmap(block, transform_metadata={nnx.PARTITION_NAME: "layers"})
        blocks = [stack(rngs.fork(split=depth))]
    else:
        blocks = [block(rngs) for _ in range(depth)]
    ends = [
        nnx.Embed(VOCAB, WIDTH, rngs=rngs),
        nnx.LayerNorm(WIDTH, rngs=rngs),
        linear(WIDTH, VOCAB),
    ]
    return nnx.List([*blocks, *ends])
