"""The trainable encoder that runs the host's own vision module, whatever its architecture."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..adapters import EncodedImages, ModelRunner, ProcessedImage, override_forwards
from ..base_model import BaseModelComponents
from ..data import ImageBatch
from ..errors import ConfigError
from ..runtime import DeviceConfig
from ..swap import (
    BlockOutputs,
    LoadedHost,
    find_feature_blocks,
    record_outputs,
    replay_outputs,
    use_tensors,
)
from ..tower import find_blocks, get_block_index, normalize_pixels
from .encoder import TRAINABLE_LAYER_NAMES, EncoderOutput, TrainableEncoder, replace_submodule, set_norm_eps
from .optim.projected_linear import ProjectedGradientLinear


class FrozenStates(NamedTuple):
    """What no trainable weight affects, for one image.

    Attributes:
        block_outputs: The outputs of the last frozen block, and of the frozen blocks that the host reads directly.
        reference_states: The image's entry of `EncoderOutput.reference_features`, if the encoder keeps them.
    """

    block_outputs: BlockOutputs
    reference_states: Tensor | None


class HostEncoder(TrainableEncoder):
    """Trains the vision module of a host in transformers.

    The host's runner drives its tower, one image at a time, so positions, attention windows and inner-block features
    are the host's own. During that call the frozen blocks replay their outputs, and each trainable block delegates to
    a copy that holds the trainable layers. The host keeps its original weights during and after training.

    Args:
        base: The original tower.
        runner: The host.
        trainable_blocks: The indices of the blocks to train.
        device_config: The device and the compute dtype.
        keep_reference: Whether to compute `EncoderOutput.reference_features`.
        frozen_weights: A complete tower under canonical names, to use in place of the host's tensors.

    Raises:
        ConfigError: If the host is not a model of transformers, does not use its last trainable block, or has a
            trainable block without linear layers.
    """

    def __init__(
        self,
        base: BaseModelComponents,
        runner: ModelRunner,
        trainable_blocks: range,
        device_config: DeviceConfig,
        *,
        keep_reference: bool = False,
        frozen_weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(base, runner, trainable_blocks, device_config)
        if base.host is None or base.host.adapter.codebase != "transformers":
            raise ConfigError(f"Training without timm needs a host in transformers, but {base.name} is not one.")
        self._keep_reference = keep_reference
        # `set_host` replaces `runner`, but the blocks remain those of this host.
        self._tower_runner = runner
        self._tower_eps = base.numerics.eps
        self._loaded_host = LoadedHost(runner.model)
        self._parameter_names = self._loaded_host.map_parameter_names(base.host.weights)
        self._host_blocks = find_blocks(self._loaded_host.module)
        self._frozen_blocks = self._host_blocks[: trainable_blocks.start]
        self._feature_blocks = self._find_feature_blocks() if trainable_blocks else []
        self._frozen_tensors = {} if frozen_weights is None else self._convert_frozen_weights(frozen_weights)
        self._cached_layouts: dict[Hashable, FrozenStates] = {}
        self.final_norm = _build_final_norm(base).to(device_config.device)
        self.block_copies = nn.ModuleList(self._build_trainable_block(index) for index in trainable_blocks)

    def get_blocks(self) -> Any:
        return self._host_blocks[: self.base.active_block_count]

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        """Normalize the output of each block that the host reads. They are concatenated in the last dimension."""
        if isinstance(self.final_norm, nn.Identity):
            return hidden_states
        return self.final_norm(hidden_states.float().unflatten(-1, (-1, self.base.architecture.hidden_size))).flatten(
            -2
        )

    def build_frozen_copy(self, weights: Mapping[str, Tensor], device_config: DeviceConfig) -> HostEncoder:
        base = replace(self.base, numerics=replace(self.base.numerics, eps=self._tower_eps))
        encoder = HostEncoder(base, self._tower_runner, range(0), device_config, frozen_weights=weights)
        encoder.set_host(self.base, self.runner, 0)
        return encoder

    def clear_cache(self) -> None:
        super().clear_cache()
        self._cached_layouts.clear()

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
        if frozen_states is None:
            frozen_states = self.run_frozen_blocks(batch, dataset_name, use_cache)
        images = self._get_processed_images(batch)
        forwards = {
            self._host_blocks[index]: partial(self._run_trainable_block, block)
            for index, block in zip(self.trainable_blocks, self.block_copies)
        }
        hidden_states = []
        with self._configure_tower(), override_forwards(forwards):
            for image, states in zip(images, frozen_states):
                with replay_outputs(self._frozen_blocks, states.block_outputs):
                    hidden_states += self._tower_runner.encode_images([image]).hidden_states
        features = EncodedImages(images, hidden_states)
        if not self._keep_reference:
            return EncoderOutput(features, features, None)
        reference_features = EncodedImages(images, [states.reference_states for states in frozen_states])
        return EncoderOutput(features, features, reference_features)

    def run_frozen_blocks(self, batch: ImageBatch, dataset_name: str, use_cache: bool = True) -> list[FrozenStates]:
        if not self._frozen_blocks and not self._keep_reference:
            return [FrozenStates({}, None) for _ in batch.samples]
        frozen_states = []
        for sample, image in zip(batch.samples, self._get_processed_images(batch)):
            key = self._get_cache_key(dataset_name, sample, image.pixel_values)
            is_cacheable = sample.area == 1
            if is_cacheable and (values := self.cache.get(key)) is not None:
                values = values.to(self.device_config.device, non_blocking=True)
                frozen_states.append(_unflatten_states(values, self._cached_layouts[key]))
                continue
            frozen_states.append(self._compute_frozen_states(image))
            if is_cacheable and use_cache and not self.device_config.low_memory:
                self._add_to_cache(key, frozen_states[-1])
        return frozen_states

    def _find_feature_blocks(self) -> list[int]:
        feature_blocks = find_feature_blocks(self._tower_runner, self._host_blocks)
        used_block_count = 1 + max(feature_blocks, default=-1)
        if used_block_count < self.trainable_blocks.stop:
            raise ConfigError(
                f"{self.base.name} reads only the first {used_block_count} blocks of its tower, but its adapter "
                f"reports {self.base.active_block_count}, so the last trainable block would get no gradient. "
                "Register an adapter whose `count_active_layers` returns the first number."
            )
        return feature_blocks

    def _build_trainable_block(self, block_index: int) -> nn.Module:
        """Return a copy of a block that shares its frozen tensors with the host, and add its layers to `layers`."""
        host_block = self._host_blocks[block_index]
        module_names = {
            id(module.weight): name for name, module in host_block.named_modules() if isinstance(module, nn.Linear)
        }
        shared_tensors: dict[int, Any] = {
            id(parameter): nn.Parameter(parameter.detach(), requires_grad=False)
            for parameter in host_block.parameters()
        }
        block = copy.deepcopy(host_block, shared_tensors)
        layer_count = len(self.layers)
        for weight_name in self._list_matrix_names(block_index):
            parameters = [self._loaded_host.parameters[name] for name in self._parameter_names.get((weight_name,), ())]
            if parameters and all(id(parameter) in module_names for parameter in parameters):
                names = [module_names[id(parameter)] for parameter in parameters]
                _replace_linear_modules(block, names, self._create_layer(weight_name))
        if len(self.layers) == layer_count:
            raise ConfigError(
                f"Block {block_index} of the tower of {self.base.name} has no `nn.Linear` whose weight is in its "
                "checkpoint, so it cannot be trained."
            )
        return block

    def _list_matrix_names(self, block_index: int) -> list[str]:
        if not self.base.architecture.is_native:
            return [f"blocks.{block_index}.{name}.weight" for name in TRAINABLE_LAYER_NAMES]
        weights = self.base.weights
        return sorted(name for name in weights if get_block_index(name) == block_index and weights[name].ndim == 2)

    def _convert_frozen_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a tensor in the compute dtype for each parameter of the host's vision module."""
        assert self.base.host is not None
        tensors = {name: parameter.detach() for name, parameter in self._loaded_host.parameters.items()}
        for mapping in self.base.host.weights.mappings:
            if parameter_names := self._parameter_names.get(mapping.canonical_names):
                external_tensors = mapping.transform.to_external(*(weights[name] for name in mapping.canonical_names))
                tensors.update(zip(parameter_names, external_tensors))
        return {
            name: tensor.to(self._loaded_host.parameters[name].device, self.device_config.dtype).contiguous()
            for name, tensor in tensors.items()
        }

    @contextmanager
    def _configure_tower(self) -> Iterator[None]:
        """Give the host's tower the frozen weights and the current norm epsilon, inside the `with` block."""
        with ExitStack() as stack:
            if self._frozen_tensors:
                stack.enter_context(use_tensors(self._loaded_host.parameters, self._frozen_tensors))
            if self.base.numerics.eps != self._tower_eps and not self.base.architecture.is_native:
                stack.callback(set_norm_eps, self._host_blocks, self._tower_eps)
                set_norm_eps(self._host_blocks, self.base.numerics.eps)
            yield

    def _get_processed_images(self, batch: ImageBatch) -> list[ProcessedImage]:
        if batch.images or not batch.samples:
            return batch.images
        template = self._get_untiled_template()
        if self.base.architecture.is_native or template.tile_count > 1:
            raise ConfigError(
                f"The images of {self.base.name} must come from its processor, which makes no random crops. "
                "Set the recipe's `least_area` to 1."
            )
        pixels = normalize_pixels(batch.pixels, self.base.preprocessing)
        return [replace(template, pixel_values=pixel_values) for pixel_values in pixels.split(1)]

    def _run_trainable_block(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # `forward` and not `__call__`: the hooks that were copied with the block already run on the host's block.
        forward = partial(block.forward, **kwargs)
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False)
        return forward(*args)

    @torch.no_grad()
    def _compute_frozen_states(self, image: ProcessedImage) -> FrozenStates:
        """Run the original tower. Its later blocks are skipped unless they provide the reference features."""
        with self._configure_tower(), record_outputs(self._frozen_blocks, self._feature_blocks) as outputs:
            skipped_blocks = [] if self._keep_reference else self._host_blocks[len(self._frozen_blocks) :]
            last_outputs = outputs.get(len(self._frozen_blocks) - 1, [])
            with override_forwards(dict.fromkeys(skipped_blocks, lambda *_args, **_kwargs: last_outputs[-1])):
                hidden_states = self._tower_runner.encode_images([image]).hidden_states[0]
        return FrozenStates(outputs, hidden_states if self._keep_reference else None)

    def _add_to_cache(self, key: Hashable, states: FrozenStates) -> None:
        """Store the values of `states` as one tensor, and their shapes and dtypes as tensors on the meta device."""
        tensors: list[Tensor] = []

        def extract_values(tensor: Tensor) -> Tensor:
            tensors.append(tensor.reshape(-1))
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        layout = _map_states(states, extract_values)
        self.cache.add(key, torch.cat(tensors))
        if self.cache.get(key) is not None:
            self._cached_layouts[key] = layout


class _LinearSlice(nn.Module):
    """The query, key or value part of a fused layer. The three parts share one matrix, and so one projection."""

    def __init__(self, fused_layer: ProjectedGradientLinear, output_slice: slice) -> None:
        super().__init__()
        self.fused_layer = fused_layer
        self.output_slice = output_slice

    def forward(self, inputs: Tensor) -> Tensor:
        return self.fused_layer(inputs, self.output_slice)


def _replace_linear_modules(block: nn.Module, module_names: list[str], layer: ProjectedGradientLinear) -> None:
    """Replace the modules of `block` whose concatenated weights form that of `layer`."""
    if len(module_names) == 1:
        replace_submodule(block, module_names[0], layer)
        return
    slice_size = len(layer.weight) // len(module_names)
    for index, name in enumerate(module_names):
        replace_submodule(block, name, _LinearSlice(layer, slice(index * slice_size, (index + 1) * slice_size)))


def _map_states(states: FrozenStates, function: Callable[[Tensor], Tensor]) -> FrozenStates:
    """Apply `function` to each tensor of `states`, in a fixed order. A block may return a tensor or a tuple."""

    def map_value(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return type(value)(map(map_value, value))
        return function(value) if isinstance(value, Tensor) else value

    block_outputs = {index: map_value(outputs) for index, outputs in states.block_outputs.items()}
    return FrozenStates(block_outputs, map_value(states.reference_states))


def _unflatten_states(values: Tensor, layout: FrozenStates) -> FrozenStates:
    """Invert `HostEncoder._add_to_cache`."""
    offset = 0

    def take_values(placeholder: Tensor) -> Tensor:
        nonlocal offset
        offset += placeholder.numel()
        return values[offset - placeholder.numel() : offset].reshape(placeholder.shape).to(placeholder.dtype)

    return _map_states(layout, take_values)


def _build_final_norm(base: BaseModelComponents) -> nn.Module:
    """Return the tower's final norm. That of a Q-Former host or of a native tower is applied by the host."""
    if base.architecture.is_native or "norm.weight" not in base.weights:
        return nn.Identity()
    norm = nn.LayerNorm(base.architecture.hidden_size, eps=base.numerics.eps)
    norm.load_state_dict({name: base.weights[f"norm.{name}"] for name in ("weight", "bias")})
    return norm.requires_grad_(False)
