"""Reads the weights and Adam's state that accelerate saved under FSDP, in one process and without a process group.

Release 0.1.0 wrote these under `accelerate launch --use_fsdp` if only the decoder layers were wrapped. A full state
dict is two pickles. A sharded one is two directories of `torch.distributed.checkpoint`, whose own reader unpickles
`.metadata` without restriction.
"""

from __future__ import annotations

import io
import pickle
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from .checkpoint_scan import PickleStub, load_state
from .stored_parameters import WEIGHT_KEY, StoredParameters, index_loaded_parameters


class _MetadataUnpickler(pickle.Unpickler):
    """Imports nothing: `torch.Size` becomes a tuple, and every other global a stub."""

    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else type("Stub", (PickleStub,), {})


def index_full_state_dict(directory: Path) -> StoredParameters:
    """Index a checkpoint of `--fsdp_state_dict_type FULL_STATE_DICT`, the default of FSDP1."""
    weights = load_state(directory / "pytorch_model_fsdp.bin")
    states = load_state(directory / "optimizer.bin")["state"]
    # The weights of a LoRA have other names than their states, so one parameter may have two entries.
    return index_loaded_parameters(
        {
            name: {**states.get(name, {}), **({WEIGHT_KEY: weights[name]} if name in weights else {})}
            for name in {*weights, *states}
        }
    )


def index_sharded_state_dict(directory: Path) -> StoredParameters:
    """Index a checkpoint of `--fsdp_state_dict_type SHARDED_STATE_DICT`, the default of FSDP2."""
    parameters: StoredParameters = defaultdict(dict)
    for shard_directory in (directory / "pytorch_model_fsdp_0", directory / "optimizer_0"):
        with (shard_directory / ".metadata").open("rb") as stream:
            metadata = _MetadataUnpickler(stream).load()
        chunks = defaultdict(list)
        for index, location in metadata.storage_data.items():
            chunks[index.fqn].append((getattr(index, "offset", None) or (), location))
        for flat_name, key_path in metadata.planner_data.items():
            shape = getattr(metadata.state_dict_metadata[flat_name], "size", ())
            read_tensor = partial(_read_chunks, shard_directory, shape, chunks[flat_name])
            if key_path[0] == "model":
                parameters[key_path[1]][WEIGHT_KEY] = read_tensor
            elif key_path[:2] == ("optimizer", "state"):
                parameters[key_path[2]][key_path[3]] = read_tensor
    return parameters


def _read_chunks(directory: Path, shape: tuple[int, ...], chunks: list[tuple[tuple[int, ...], Any]]) -> Tensor:
    """Assemble a tensor of `shape` from `chunks`: the offsets of each in the tensor, and its location in a file."""
    tensor = None
    for offsets, location in chunks:
        with (directory / Path(location.relative_path).name).open("rb") as stream:
            stream.seek(location.offset)
            chunk = load_state(io.BytesIO(stream.read(location.length)))
        tensor = chunk.new_zeros(shape) if tensor is None else tensor
        tensor[tuple(slice(offset, offset + size) for offset, size in zip(offsets, chunk.shape))] = chunk
    if tensor is None:
        raise ValueError(f"{directory.name}/.metadata lists a tensor of shape {shape} without data")
    return tensor
