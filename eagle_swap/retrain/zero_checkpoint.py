"""Reads the fp32 weights and Adam's state from a checkpoint of DeepSpeed's ZeRO, without DeepSpeed.

Release 0.1.0 wrote these under `accelerate launch --use_deepspeed`. Each process has a file with its partition of one
flat buffer per parameter group. In stages 1 and 2, the partitions are consecutive ranges of that buffer. In stage 3,
every parameter is padded and divided equally among the processes. Stage 0 has no partitions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checkpoint_scan import load_state
from .stored_parameters import MOMENT_KEYS, STEP_KEY, WEIGHT_KEY, StoredParameters, index_loaded_parameters


def index_zero_checkpoint(directory: Path, optimizer_names: Sequence[str]) -> StoredParameters:
    """Index the parameters in `directory`, a `global_stepN`.

    Args:
        directory: The directory that DeepSpeed wrote.
        optimizer_names: The trainable parameters in the optimizer's order, which stage 0 does not store.

    Raises:
        ValueError: If a process's file is missing, or the optimizer's state was offloaded to NVMe.
    """
    if (directory / "offloaded_tensors").exists():
        raise ValueError("DeepSpeed offloaded the optimizer's state to NVMe, and only eagle-swap 0.1.0 resumes that")
    model_state = load_state(_find_file(directory, "mp_rank_00_model_states.pt", "zero_pp_rank_0_"))
    if model_state["param_shapes"] is None:
        return _index_stage_0(model_state, optimizer_names)

    def load_partition(rank: int) -> dict[str, Any]:
        path = _find_file(directory, f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", "bf16_")
        return dict(load_state(path)["optimizer_state_dict"])

    partitions = [load_partition(rank) for rank in range(model_state["dp_world_size"])]
    is_stage_3 = "fp32_flat_groups" in partitions[0]
    weights_key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    optimizer_key = "optimizer_state_dict" if is_stage_3 else "base_optimizer_state"
    optimizers = [partition[optimizer_key] for partition in partitions]
    # With `elastic_checkpoint`, DeepSpeed saves only the list of states.
    process_states = [optimizer if isinstance(optimizer, list) else optimizer["state"] for optimizer in optimizers]
    alignment_paddings = partitions[0].get("param_alignment_paddings")

    parameters: StoredParameters = {}
    for group_index, shapes in enumerate(model_state["param_shapes"]):
        if not shapes:
            continue
        states = [states_by_group[group_index] for states_by_group in process_states]
        buffers = {key: [state[key] for state in states] for key in MOMENT_KEYS}
        buffers[WEIGHT_KEY] = [partition[weights_key][group_index] for partition in partitions]
        offset = 0
        for index, (name, shape) in enumerate(shapes.items()):
            size = math.ceil(shape.numel() / len(partitions)) if is_stage_3 else shape.numel()
            read_range = _read_from_each_partition if is_stage_3 else _read_across_partitions
            parameters[name] = {
                key: partial(read_range, tensors, offset, size, shape) for key, tensors in buffers.items()
            }
            parameters[name][STEP_KEY] = partial(torch.as_tensor, states[0][STEP_KEY])
            offset += size + (alignment_paddings[group_index][index] if alignment_paddings else 0)
    return parameters


def _index_stage_0(model_state: dict[str, Any], optimizer_names: Sequence[str]) -> StoredParameters:
    optimizer, weights = model_state["optimizer"], model_state["module"]
    if "fp32_groups" in optimizer:  # under bf16, `module` has only the rounded weights
        weights = dict(zip(optimizer_names, (weight for group in optimizer["fp32_groups"] for weight in group)))
        optimizer = optimizer["optimizer_state_dict"]
    states = {name: optimizer["state"][index] for index, name in enumerate(optimizer_names)}
    return index_loaded_parameters({name: {WEIGHT_KEY: weights[name], **state} for name, state in states.items()})


def _find_file(directory: Path, file_name: str, optional_prefix: str) -> Path:
    for path in (directory / file_name, directory / f"{optional_prefix}{file_name}"):
        if path.is_file():
            return path
    raise ValueError(f"{directory.name} has neither {file_name} nor {optional_prefix}{file_name}")


def _read_across_partitions(partitions: Sequence[Tensor], offset: int, size: int, shape: torch.Size) -> Tensor:
    """Return `size` elements from `offset` of the concatenated `partitions`, and copy no others."""
    slices = []
    for partition in partitions:
        slices.append(partition[max(0, offset) : max(0, offset + size)])
        offset -= len(partition)
    return torch.cat(slices).view(shape)


def _read_from_each_partition(partitions: Sequence[Tensor], offset: int, size: int, shape: torch.Size) -> Tensor:
    """Return the concatenation of `size` elements from `offset` of each partition, without the padding at its end."""
    return torch.cat([partition[offset : offset + size] for partition in partitions])[: shape.numel()].view(shape)
