from functools import partial

import pytest
import torch
from timm.layers import Mlp
from torch import nn

from eagle_swap.runtime import DeviceConfig
from eagle_swap.train.fused_mlp import fuse_activation


@pytest.mark.parametrize("approximation", ["tanh", "none"])
@torch.no_grad()
def test_fuse_activation_keeps_the_output_and_the_parameter_names(approximation):
    mlp, inputs = Mlp(8, 12, act_layer=partial(nn.GELU, approximation)), 3 * torch.randn(2, 5, 8)
    expected, names = mlp(inputs), list(mlp.state_dict())
    fuse_activation(mlp, DeviceConfig(torch.device("cpu"), torch.float32))
    torch.testing.assert_close(mlp(inputs), expected)
    assert list(mlp.state_dict()) == names
    assert isinstance(mlp.act, nn.Identity) == (approximation == "tanh" and torch.backends.mkldnn.is_available())
