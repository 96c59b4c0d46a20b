"""Shards the LLaVA under training with FSDP2: its weights, their gradients and the optimizer's state."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from ..runtime import DeviceConfig, import_fsdp2, select_backend
from ..utils import is_dtensor, is_torch_older_than, read_json_object

_FSDP2_REMEDY = "Launch without --use_fsdp and --use_deepspeed"


def should_shard(world_size: int) -> bool:
    """Return whether `accelerate launch` asks for FSDP, or for DeepSpeed, whose ZeRO-3 shards the same tensors."""
    is_requested = "true" in (os.environ.get("ACCELERATE_USE_FSDP"), os.environ.get("ACCELERATE_USE_DEEPSPEED"))
    return is_requested and (world_size > 1 or _should_offload())


def check_sharding_support(world_size: int) -> None:
    """Raise `ConfigError` if the launcher asks for sharding, and torch is too old for it."""
    if should_shard(world_size):
        import_fsdp2(_FSDP2_REMEDY)


@contextmanager
def init_offload_group(device_config: DeviceConfig) -> Iterator[None]:
    """Give a single process that offloads its parameters the process group that FSDP2 needs.

    On a GPU, FSDP2 would create one with only NCCL, which cannot reduce the norm of gradients in CPU memory.
    """
    if not should_shard(1) or distributed.is_initialized():
        yield
        return
    distributed.init_process_group(
        select_backend(device_config.is_gpu), store=distributed.HashStore(), rank=0, world_size=1
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def shard_model(model: Any, device_config: DeviceConfig, world_size: int) -> None:
    """Move this process's shard of `model`, a LLaVA or a PEFT model around one, to its device.

    Each decoder layer is gathered by itself. The frozen tower is small, and is replicated.
    """
    fsdp = import_fsdp2(_FSDP2_REMEDY)
    device = device_config.device
    is_mixed_precision = device_config.dtype != torch.float32
    options: dict[str, Any] = {
        "mesh": distributed.init_device_mesh(device.type, (world_size,)),
        # Autocast converts the inputs. FSDP would also round the rotary embeddings.
        "mp_policy": fsdp.MixedPrecisionPolicy(
            device_config.dtype if is_mixed_precision else None, torch.float32, cast_forward_inputs=False
        ),
    }
    if _should_offload():
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device_config.is_gpu)
    llava = model.get_base_model() if hasattr(model, "get_base_model") else model
    tower_parameters = set(llava.model.vision_tower.to(device).parameters())
    for layer in llava.model.language_model.layers:
        _unify_dtypes(layer, tower_parameters)
        fsdp.fully_shard(layer, **options)
    _unify_dtypes(model, tower_parameters)
    fsdp.fully_shard(model, ignored_params=tower_parameters, **options)


def gather_tensor(tensor: Any) -> Tensor:
    """Return the complete value of `tensor`. If it is sharded, every process must make this call."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def shard_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Return `tensor`, which every process holds, with the dtype, the device and the sharding of `parameter`."""
    tensor = tensor.to(parameter.dtype)
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor.to(parameter.device, copy=True)  # a shard that is a view would keep the complete tensor allocated


def _unify_dtypes(module: nn.Module, ignored_parameters: set[nn.Parameter]) -> None:
    """Before torch 2.8, FSDP2 rejects frozen bf16 parameters beside trainable fp32 ones. Convert those to fp32."""
    if not is_torch_older_than("2.8"):
        return
    parameters = [item for item in module.parameters() if item not in ignored_parameters and not is_dtensor(item)]
    if len({parameter.dtype for parameter in parameters}) > 1:
        for parameter in parameters:
            parameter.data = parameter.data.float()


def _should_offload() -> bool:
    """Return whether the launcher's options, or the file of `--deepspeed_config_file`, ask for offloading."""
    devices = {os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{name}_DEVICE") for name in ("OPTIMIZER", "PARAM")}
    config_path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "")
    if os.path.isfile(config_path):
        zero_config = read_json_object(Path(config_path)).get("zero_optimization", {})
        devices.update((zero_config.get(key) or {}).get("device") for key in ("offload_optimizer", "offload_param"))
    return bool(devices & {"cpu", "nvme"}) or os.environ.get("FSDP_OFFLOAD_PARAMS") == "true"
