"""Fuses the tanh approximation of GELU into the preceding linear layer, for frozen blocks on a CPU.

torch's own CPU kernel for that activation, which SigLIP uses, takes four times as long as that of the exact GELU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import DeviceConfig


class _LinearTanhGelu(nn.Module):
    """oneDNN's linear layer with its fused activation. It has no backward pass."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "gelu", [], "tanh")


def fuse_activation(mlp: Any, device_config: DeviceConfig) -> None:
    """Fuse `fc1` and `act` of a timm `Mlp` that no gradient passes through, if that is supported and faster."""
    is_supported = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    is_cpu_fp32 = device_config.device.type == "cpu" and device_config.dtype == torch.float32
    if is_supported and is_cpu_fp32 and getattr(mlp.act, "approximate", None) == "tanh":
        mlp.fc1, mlp.act = _LinearTanhGelu(mlp.fc1), nn.Identity()
