"""Keeps frozen models that do not fit in memory together, and moves them to the device one at a time."""

from __future__ import annotations

import math
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ConfigError, OutputError
from ..utils import count_tensor_bytes, format_bytes
from .memory import get_available_gpu_bytes

# The rest of the memory is left to activations, the trainable model and its optimizer.
_MAX_WEIGHT_FRACTION = 0.7
# torch's own alignment. With another one, a CPU kernel can round differently.
_ALIGNMENT_BYTES = 64
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class OffloadPool:
    """Groups of frozen parameters, of which those that exceed `capacity_bytes` are offloaded.

    Offloaded parameters are in CPU memory, or else in a memory-mapped temporary file. A GPU gets a copy while the group
    is active. A CPU reads the file in place, so that the operating system evicts the inactive groups.

    Args:
        device: The device that computes.
        capacity_bytes: The limit on the parameters in the memory of `device`. One group is always allowed.
        directory: Where the temporary files are created. They have no name, so none remains after a kill.
    """

    def __init__(self, device: torch.device, capacity_bytes: float, directory: Path) -> None:
        self.device = device
        self.capacity_bytes = capacity_bytes
        self.directory = directory
        self._groups: list[list[nn.Parameter]] = []
        self._offloaded_tensors: dict[int, list[Tensor]] = {}
        self._active_index: int | None = None

    @property
    def offloaded_indices(self) -> list[int]:
        return sorted(self._offloaded_tensors)

    def reserve(self, byte_count: int) -> None:
        """Offload groups until a new one of `byte_count` bytes fits, or one as large as the largest so far."""
        self._offload_until_free(max([byte_count, *map(_count_bytes, self._groups)]))

    def add_group(self, parameters: Iterable[nn.Parameter]) -> None:
        """Add parameters that are on the device, under the next index."""
        self._groups.append(list(parameters))

    def fit_capacity(self) -> None:
        """Offload groups until any one of them can be activated. Call this after the last `add_group`."""
        while self._offload_until_free(max((self._count_group_bytes(i) for i in self._offloaded_tensors), default=0)):
            pass

    def activate(self, index: int) -> None:
        """Move the group at `index` to the device, in place of the offloaded group that was active."""
        if index == self._active_index or self.device.type == "cpu":
            return
        previous_index, self._active_index = self._active_index, None
        if previous_index is not None:
            _assign_data(self._groups[previous_index], self._offloaded_tensors[previous_index])
        if index in self._offloaded_tensors:
            self._active_index = index
            _assign_data(self._groups[index], (tensor.to(self.device) for tensor in self._offloaded_tensors[index]))

    def _count_group_bytes(self, index: int) -> int:
        return _count_bytes(self._groups[index])

    def _offload_until_free(self, byte_count: int) -> bool:
        """Offload the latest groups until `byte_count` more bytes fit or none is left. Return whether any was."""
        resident_indices = [
            index for index, group in enumerate(self._groups) if group and index not in self._offloaded_tensors
        ]
        offloaded_count = len(self._offloaded_tensors)
        while (
            resident_indices and byte_count + sum(map(self._count_group_bytes, resident_indices)) > self.capacity_bytes
        ):
            self._offload_group(resident_indices.pop())
        return len(self._offloaded_tensors) > offloaded_count

    def _offload_group(self, index: int) -> None:
        parameters = self._groups[index]
        if any(parameter.dtype == torch.int8 for parameter in parameters):  # bitsandbytes holds other references
            raise ConfigError(
                "The hosts do not fit in memory together, and 8-bit weights cannot be offloaded. Pass --bits 4."
            )
        if self.device.type != "cpu" and 2 * _count_bytes(parameters) < get_available_cpu_bytes():
            tensors = [parameter.data.cpu() for parameter in parameters]
        else:
            tensors = _map_to_file([parameter.data for parameter in parameters], self.directory)
        self._offloaded_tensors[index] = tensors
        _assign_data(parameters, tensors)
        torch.cuda.empty_cache()


def get_weight_capacity(device: torch.device) -> float:
    """Return the number of bytes of frozen weights that this process can keep on `device`."""
    if device.type != "cuda":
        return _MAX_WEIGHT_FRACTION * get_available_cpu_bytes()
    torch.cuda.empty_cache()
    return _MAX_WEIGHT_FRACTION * get_available_gpu_bytes(device)


def get_available_cpu_bytes() -> float:
    """Return this process's share of the memory that Linux and its cgroup leave, or infinity on other systems."""
    limits = [math.inf]
    with suppress(OSError):
        limits += [1024 * int(size) for size in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())]
        resident_kilobytes = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
        for path in _CGROUP_LIMIT_PATHS:
            with suppress(OSError, ValueError):  # `max` means no limit
                limits.append(int(Path(path).read_text()) - 1024 * sum(map(int, resident_kilobytes)))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(map(count_tensor_bytes, tensors))


def _assign_data(parameters: Sequence[nn.Parameter], tensors: Iterable[Tensor]) -> None:
    for parameter, tensor in zip(parameters, tensors):
        parameter.data = tensor


def _map_to_file(tensors: Sequence[Tensor], directory: Path) -> list[Tensor]:
    """Return copies of `tensors` that are backed by a temporary file, which exists for as long as they do."""
    byte_ranges = []
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            for tensor in tensors:  # A write to the mapping would raise SIGBUS on a full disk.
                start = file.tell()
                file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
                byte_ranges.append(slice(start, file.tell()))
                file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            file.flush()
            mapped_bytes = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
    except OSError as error:
        raise OutputError(
            f"The hosts do not fit in memory together, and {format_bytes(_count_bytes(tensors))} of weights cannot be "
            f"offloaded to {directory} ({error.strerror}). Free space on that disk, or pass --bits 4 or fewer hosts."
        ) from error
    return [
        mapped_bytes[byte_range].view(tensor.dtype).view(tensor.shape)
        for tensor, byte_range in zip(tensors, byte_ranges)
    ]
