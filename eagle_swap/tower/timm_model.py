"""Builds any supported tower as timm's VisionTransformer, and pools its features."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import IncompatibleTowerError
from ..runtime import DeviceConfig
from ..utils import (
    format_truncated_list,
    is_package_installed,
    require_timm_vision_transformer,
    timm_supports_meta_device,
)
from .config import NumericsConfig, PreprocessingConfig, TowerArchitecture
from .pooling import pool_masked_tokens


class _QuickGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


# Classes and not timm's string names, which the timm 0.6 of the original codebases does not accept.
_ACTIVATIONS = {"gelu": nn.GELU, "gelu_tanh": partial(nn.GELU, "tanh"), "quick_gelu": _QuickGelu}


def can_build_timm_model(numerics: NumericsConfig) -> bool:
    """Return whether timm is installed, and `build_timm_model` supports the activation of `numerics`."""
    return numerics.activation in _ACTIVATIONS and is_package_installed("timm")


def build_timm_model(
    weights: Mapping[str, Tensor], architecture: TowerArchitecture, numerics: NumericsConfig, image_size: int
) -> Any:
    """Build a frozen fp32 `VisionTransformer` in evaluation mode.

    Args:
        weights: The tensors by canonical name, which are copied. They decide whether it has a final norm and a head.
        architecture: The dimensions of the tower.
        numerics: The head count, the activation and the norm epsilon.
        image_size: The side of the input, in pixels.

    Raises:
        IncompatibleTowerError: If the activation is unsupported, or `weights` do not match the other arguments.
    """
    require_timm_vision_transformer()
    from timm.models.vision_transformer import VisionTransformer

    if numerics.activation not in _ACTIVATIONS:
        raise IncompatibleTowerError(f"The activation {numerics.activation} is not one of {', '.join(_ACTIVATIONS)}.")
    state_dict = {name: weights[name].to(torch.float32, copy=True).contiguous() for name in weights}
    if "head.weight" in state_dict:
        state_dict.setdefault("head.bias", torch.zeros(len(state_dict["head.weight"])))  # CLIP's projection has none
    token_pool = "token" if architecture.class_token_count else ""
    with torch.device("meta" if timm_supports_meta_device() else "cpu"):
        model = VisionTransformer(
            img_size=image_size,
            patch_size=architecture.patch_size,
            num_classes=len(state_dict.get("head.weight", ())),
            global_pool="map" if "attn_pool.latent" in state_dict else token_pool,
            embed_dim=architecture.hidden_size,
            depth=architecture.block_count,
            num_heads=numerics.head_count,
            mlp_ratio=(architecture.intermediate_size + 0.5) / architecture.hidden_size,  # timm rounds the product down
            class_token=bool(architecture.class_token_count),
            pre_norm=architecture.kind == "clip",
            norm_layer=partial(nn.LayerNorm, eps=numerics.eps),
            act_layer=_ACTIVATIONS[numerics.activation],
            weight_init="skip",
        )
    if "norm.weight" not in state_dict:
        model.norm = nn.Identity()
    _assign_parameters(model, state_dict)
    return model.requires_grad_(False).eval()


def prepare_model(model: Any, device_config: DeviceConfig) -> Any:
    """Move `model` to the device, and cast its linear layers once instead of in every autocast call. Return it."""
    for module in model.to(device_config.device).modules():
        if type(module) is nn.Linear:
            module.to(device_config.dtype)
    for block in model.blocks:
        block.attn.fused_attn = device_config.uses_fused_attention
    return model


def normalize_pixels(pixels: Tensor, preprocessing: PreprocessingConfig) -> Tensor:
    """Normalize uint8 channels-last images and make them channels-first. Floating-point images are returned as is."""
    if pixels.is_floating_point():
        return pixels
    # A blocking copy would wait for the GPU.
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std]).to(pixels.device, non_blocking=True)
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


def embed_patches(model: Any, pixels: Tensor, preprocessing: PreprocessingConfig) -> Tensor:
    """Compute the input of the first block.

    Args:
        model: The result of `build_timm_model`.
        pixels: uint8 images of shape `(image_count, height, width, 3)`, or floating-point images that are already
            normalized, of shape `(image_count, 3, height, width)`.
        preprocessing: The mean and standard deviation for uint8 images.

    Returns:
        Tokens of shape `(image_count, token_count, hidden_size)`.
    """
    return model.norm_pre(model._pos_embed(model.patch_embed(normalize_pixels(pixels, preprocessing))))


def embed_regions(model: Any, hidden_states: Tensor, patch_weights: Tensor) -> Tensor:
    """Project each region's weighted mean of the normalized patch tokens into the joint image-text space.

    For SigLIP, the result is the output of its pooling head with `patch_weights` as the attention weights.

    Args:
        model: The result of `build_timm_model`.
        hidden_states: The output of the last block, of shape `(image_count, token_count, hidden_size)`.
        patch_weights: Non-negative weights of shape `(image_count, region_count, patch_count)`.

    Returns:
        Embeddings of shape `(image_count, region_count, embedding_size)`.
    """
    pooled = pool_masked_tokens(model.norm(hidden_states[:, model.num_prefix_tokens :]), patch_weights)
    attention_pool = model.attn_pool
    if attention_pool is None:
        return model.head(pooled)
    values = attention_pool.proj(attention_pool.kv(pooled).chunk(2, dim=-1)[1])
    return values + attention_pool.mlp(attention_pool.norm(values))


def embed_image(model: Any, hidden_states: Tensor) -> Tensor:
    """Pool the last block's output by the class token or the pooling head, into `(image_count, embedding_size)`."""
    return model.forward_head(model.norm(hidden_states))


def _assign_parameters(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Do a strict `load_state_dict(state_dict, assign=True)`, which torch 2.0 lacks."""
    expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    actual_shapes = {name: tensor.shape for name, tensor in state_dict.items()}
    if mismatched_names := sorted({name for name, _ in expected_shapes.items() ^ actual_shapes.items()}):
        raise IncompatibleTowerError(
            f"The tower's tensors {format_truncated_list(mismatched_names)} do not match the network that its config "
            "describes. Check the image size, and that the installed timm supports this kind of tower."
        )
    for name, tensor in state_dict.items():
        module_name, _, parameter_name = name.rpartition(".")
        setattr(model.get_submodule(module_name), parameter_name, nn.Parameter(tensor))
