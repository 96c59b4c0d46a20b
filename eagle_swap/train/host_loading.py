"""Loads the frozen host of a training run, and shards its language model if one GPU cannot hold it."""

from __future__ import annotations

import os
from dataclasses import replace

import torch
from torch import nn

from ..adapters import HostReference, ModelRunner, load_runner
from ..errors import ConfigError
from ..runtime import DeviceConfig, DistributedContext, get_usable_gpu_bytes
from ..utils import count_tensor_bytes, logger

# The rest of a GPU's memory is for the tower under training and for activations.
_MAX_HOST_MEMORY_FRACTION = 0.8


def load_training_runner(
    reference: HostReference,
    device_config: DeviceConfig,
    distributed_context: DistributedContext,
    *,
    bits: int | None = None,
    shard_host: bool | None = None,
) -> ModelRunner:
    """Load a host as `load_runner` does. Every process must make the same call.

    Args:
        reference: The host.
        device_config: This process's device.
        distributed_context: The processes of the run.
        bits: 4 or 8 to quantize the language model.
        shard_host: Whether to shard the language model's blocks over the processes with FSDP2. By default they are
            sharded under `accelerate launch --use_fsdp`, and if the host leaves too little of a GPU for training.

    Raises:
        ConfigError: If `shard_host` is set for one process, a quantized host or a host in its original codebase.
    """
    obstacle = _find_sharding_obstacle(reference, distributed_context, bits)
    if shard_host and obstacle:
        raise ConfigError(f"--shard-host {obstacle}")
    if obstacle or shard_host is False:
        return load_runner(reference, device_config, bits)
    runner = load_runner(reference, replace(device_config, device=torch.device("cpu")))
    should_shard = shard_host or os.environ.get("ACCELERATE_USE_FSDP") == "true" or _exceeds_gpu(runner, device_config)
    if any(distributed_context.all_gather_json(should_shard)):
        logger.info(f"Sharding the language model of {reference.name} over {distributed_context.world_size} processes")
        language_model = runner.language_model
        stack = language_model if language_model.config.is_encoder_decoder else runner.decoder
        for root, blocks in _find_block_lists(stack):
            distributed_context.block_sharder.shard_blocks(root, list(blocks), device_config.device)
    runner.model.to(device_config.device)
    return runner


def _find_sharding_obstacle(
    reference: HostReference, distributed_context: DistributedContext, bits: int | None
) -> str | None:
    if distributed_context.world_size == 1:
        return "needs several processes, but there is 1. Start the command with `torchrun --nproc-per-node N`."
    if bits:
        return f"cannot shard a quantized language model. Omit it, or --bits {bits}."
    if reference.adapter.codebase != "transformers":
        return f"needs a host in transformers, but {reference.name} is in its original codebase. Omit the option."
    return None


def _exceeds_gpu(runner: ModelRunner, device_config: DeviceConfig) -> bool:
    if not device_config.is_gpu:
        return False
    device = device_config.device
    host_bytes = sum(map(count_tensor_bytes, runner.model.parameters()))
    return torch.cuda.memory_allocated(device) + host_bytes > _MAX_HOST_MEMORY_FRACTION * get_usable_gpu_bytes(device)


def _find_block_lists(module: nn.Module) -> list[tuple[nn.Module, nn.ModuleList]]:
    """Return each stack of `module`, two for an encoder-decoder, as its longest `ModuleList` and the parent of that."""
    block_lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
    if block_lists:
        return [(module, max(block_lists, key=len))]
    return [stack for child in module.children() for stack in _find_block_lists(child)]
