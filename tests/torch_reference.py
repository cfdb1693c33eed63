"""Records what PyTorch's layers compute, for `test_layouts.py`.

Usage: python tests/torch_reference.py. It needs `torch`, so no test runs it.
"""

import pathlib

import safetensors.torch
import torch
from torch import nn


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


torch.manual_seed(0)
# Equal sizes wherever they can be, so that no shape gives a layout away.
LAYERS = {
    "linear": (nn.Linear(4, 4), torch.randn(2, 4)),
    "conv1d": (nn.Conv1d(3, 3, 3), torch.randn(1, 3, 5)),
    "conv2d": (nn.Conv2d(3, 3, 3), torch.randn(1, 3, 4, 5)),
    "conv3d": (nn.Conv3d(2, 2, 2), torch.randn(1, 2, 3, 3, 3)),
    "grouped": (nn.Conv2d(4, 4, 2, groups=2), torch.randn(1, 4, 3, 3)),
    "depthwise": (nn.Conv2d(2, 4, 2, groups=2), torch.randn(1, 2, 3, 3)),
    "transposed": (nn.ConvTranspose2d(3, 3, 3, stride=2), torch.randn(1, 3, 2, 3)),
    "embedding": (nn.Embedding(4, 4), torch.tensor([3, 1], dtype=torch.int32)),
    "layer_norm": (nn.LayerNorm([4, 4]), torch.randn(2, 4, 4)),
    "batch_norm": (nn.BatchNorm2d(3), torch.randn(1, 3, 3, 3)),
    "attention": (SelfAttention(4, 2, batch_first=True), torch.randn(1, 3, 4)),
}

tensors = {}
for name, (layer, x) in LAYERS.items():
    for key, value in layer.eval().state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5 if key == "running_var" else -1, 1)
        tensors[f"{name}:{key}"] = value
    tensors.update({f"{name} input": x, f"{name} output": layer(x).detach().contiguous()})
path = pathlib.Path(__file__).parent / "data" / "torch_layers.safetensors"
safetensors.torch.save_file(tensors, path, {"torch": torch.__version__})
