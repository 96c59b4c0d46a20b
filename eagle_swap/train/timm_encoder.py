"""The trainable encoder that is a timm copy of the tower."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..adapters import EncodedImages, ModelRunner
from ..base_model import BaseModelComponents
from ..data import ImageBatch
from ..runtime import DeviceConfig
from ..tower import build_timm_model, embed_patches, prepare_model
from ..utils import compile_with_fallback, require_packages
from .encoder import TRAINABLE_LAYER_NAMES, EncoderOutput, TrainableEncoder, replace_submodule
from .fused_mlp import fuse_activation


class TimmEncoder(TrainableEncoder):
    """Trains a timm model that holds the tower's weights, including the head that mask losses need.

    The arguments are those of `TrainableEncoder`. `keep_reference` enables `EncoderOutput.reference_features`.

    Attributes:
        network: The timm `VisionTransformer`.
        reference_blocks: The original blocks, from the first trainable one to the last one that the host runs.
    """

    def __init__(
        self,
        base: BaseModelComponents,
        runner: ModelRunner | None,
        trainable_blocks: range,
        device_config: DeviceConfig,
        *,
        keep_reference: bool = False,
    ) -> None:
        require_packages("Training", "timm")
        super().__init__(base, runner, trainable_blocks, device_config)
        network = build_timm_model(base.weights, base.architecture, base.numerics, base.preprocessing.image_size)
        self.network = prepare_model(network, device_config)
        self._compiled_block_fn: Callable[[nn.Module, Tensor], Tensor] | None = None
        self.reference_blocks: nn.ModuleList | None = None
        if keep_reference:
            original_blocks = network.blocks[trainable_blocks.start : base.active_block_count]
            self.reference_blocks = nn.ModuleList(copy.deepcopy(original_blocks))
        for block in network.blocks[: trainable_blocks.start]:
            fuse_activation(block.mlp, device_config)
        for block_index in trainable_blocks:
            for layer_name in TRAINABLE_LAYER_NAMES:
                layer = self._create_layer(f"blocks.{block_index}.{layer_name}.weight")
                replace_submodule(network.blocks[block_index], layer_name, layer)

    def get_blocks(self) -> Any:
        return self.network.blocks

    @property
    def is_compiled(self) -> bool:
        return self._compiled_block_fn is not None

    def compile_block(self, backend: str = "inductor") -> None:
        """Compile one block function, which all blocks share."""
        self._compiled_block_fn = compile_with_fallback(_run_block, dynamic=False, backend=backend)

    def forward(
        self,
        batch: ImageBatch,
        dataset_name: str,
        all_blocks: bool = True,
        use_cache: bool = True,
        *,
        use_compiled: bool = False,
        frozen_states: Any = None,
    ) -> EncoderOutput:
        compiled_fn = self._compiled_block_fn if use_compiled else None
        block_fn = compiled_fn or _run_block
        if compiled_fn is not None:
            frozen_states = self._compute_frozen_states(batch.pixels, compiled_fn)
        elif frozen_states is None:
            frozen_states = self.run_frozen_blocks(batch, dataset_name, use_cache)
        frozen_states = frozen_states.float()

        images = batch.images or [self._get_untiled_template()] * len(batch.samples)
        blocks = self.get_blocks()
        active_block_count = self.base.active_block_count
        active_blocks = blocks[self.trainable_blocks.start : active_block_count]
        hidden_states = self._run_blocks(active_blocks, frozen_states[:, 0], block_fn)
        final_features = None
        if all_blocks and len(blocks) > active_block_count:
            final_states = self._run_blocks(blocks[active_block_count:], hidden_states, block_fn)
            final_features = EncodedImages.from_tiles(images, final_states)
        features = EncodedImages.from_tiles(images, hidden_states)
        return EncoderOutput(
            features,
            features if final_features is None else final_features,
            None if self.reference_blocks is None else EncodedImages.from_tiles(images, frozen_states[:, 1]),
        )

    def run_frozen_blocks(self, batch: ImageBatch, dataset_name: str, use_cache: bool = True) -> Tensor:
        has_frozen_blocks = self.trainable_blocks.start > 0 or bool(self.reference_blocks)
        if has_frozen_blocks and all(sample.area == 1 for sample in batch.samples):
            return self._get_cached_frozen_states(batch, dataset_name, use_cache)
        return self._compute_frozen_states(batch.pixels, _run_block)

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        return self.network.norm(hidden_states)

    def build_frozen_copy(self, weights: Mapping[str, Tensor], device_config: DeviceConfig) -> TimmEncoder:
        encoder = TimmEncoder(replace(self.base, weights=dict(weights)), self.runner, range(0), device_config)
        encoder.base = self.base  # releases `weights`, which the network has copied
        return encoder

    def _run_blocks(
        self, blocks: Iterable[nn.Module], hidden_states: Tensor, block_fn: Callable[[nn.Module, Tensor], Tensor]
    ) -> Tensor:
        if len(hidden_states) > self.tile_batch_size:
            chunks = hidden_states.split(self.tile_batch_size)
            return torch.cat([self._run_blocks(blocks, chunk, block_fn) for chunk in chunks])
        for block in blocks:
            if self.checkpointing and torch.is_grad_enabled():
                hidden_states = checkpoint(block_fn, block, hidden_states, use_reentrant=False)
            else:
                hidden_states = block_fn(block, hidden_states)
        return hidden_states

    def _get_cached_frozen_states(self, batch: ImageBatch, dataset_name: str, store_misses: bool) -> Tensor:
        """Return the result of `_compute_frozen_states`, and compute it only for images that are not cached."""
        pixels = batch.pixels.split(batch.tile_counts)
        keys = [
            self._get_cache_key(dataset_name, sample, image_pixels)
            for sample, image_pixels in zip(batch.samples, pixels)
        ]
        states = {
            index: cached_states.to(batch.pixels.device, non_blocking=True)
            for index, key in enumerate(keys)
            if (cached_states := self.cache.get(key)) is not None
        }
        missing_indices = [index for index in range(len(keys)) if index not in states]
        # Rounding on a CPU can depend on the batch size, and a resumed run has other misses than an uninterrupted one.
        groups = [[index] for index in missing_indices]
        if missing_indices and self.device_config.is_gpu:
            groups = [missing_indices]
        for indices in groups:
            group_states = self._compute_frozen_states(torch.cat([pixels[index] for index in indices]), _run_block)
            states.update(zip(indices, group_states.split([len(pixels[index]) for index in indices])))
        if store_misses and not self.device_config.low_memory:
            for index in missing_indices:
                self.cache.add(keys[index], states[index])
        return torch.cat([states[index] for index in range(len(keys))])

    @torch.no_grad()
    def _compute_frozen_states(self, pixels: Tensor, block_fn: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
        """Return the first trainable block's input and, if they are kept, the reference features.

        The shape is `(tile_count, 1 or 2, token_count, hidden_size)`.
        """
        frozen_blocks = self.get_blocks()[: self.trainable_blocks.start]
        hidden_states = self._run_blocks(
            frozen_blocks, embed_patches(self.network, pixels, self.base.preprocessing), block_fn
        )
        if not self.trainable_blocks:
            return hidden_states[:, None]
        # The states are rounded whether or not they are cached, so that the cache does not change the result.
        states = [hidden_states.to(self.device_config.dtype)]
        if self.reference_blocks is not None:
            reference_states = self._run_blocks(self.reference_blocks, states[0].to(torch.float32), block_fn)
            states.append(reference_states.to(self.device_config.dtype))
        return torch.stack(states, dim=1)


def _run_block(block: nn.Module, hidden_states: Tensor) -> Tensor:
    return block(hidden_states)
