"""The GPU memory limit, peak memory measurement and allocator settings."""

from __future__ import annotations

import ctypes
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..errors import ConfigError
from ..utils import get_gpu_memory_fraction, set_gpu_memory_fraction

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_OUT_OF_MEMORY_MESSAGES = ("DefaultCPUAllocator", "MPS backend out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@contextmanager
def limit_gpu_memory(device: torch.device, gigabytes: float | None) -> Iterator[None]:
    """Limit this process's tensors on `device` to `gigabytes` inside the block. `None` sets no limit.

    Raises:
        ConfigError: If a limit is given, and it is not positive or `device` is not a GPU.
    """
    if gigabytes is None:
        yield
        return
    if device.type != "cuda" or not gigabytes > 0:
        raise ConfigError(f"--gpu-memory needs a GPU and a size above 0, not {gigabytes} on {device}.")
    previous_fraction = get_gpu_memory_fraction(device)
    _, total_bytes = torch.cuda.mem_get_info(device)
    set_gpu_memory_fraction(min(1.0, gigabytes * 1e9 / total_bytes), device)
    try:
        yield
    finally:
        set_gpu_memory_fraction(previous_fraction, device)


def measure_peak_memory_fraction(device: torch.device, action: Callable[[], object]) -> float:
    """Return the peak allocation of `action` as a fraction of usable GPU memory, or infinity if it runs out."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    try:
        action()
    except RuntimeError as error:
        if not is_out_of_memory_error(error):
            raise
        return math.inf
    return torch.cuda.max_memory_allocated(device) / get_usable_gpu_bytes(device)


def get_usable_gpu_bytes(device: torch.device) -> float:
    """Return the memory that this process may use on `device`, including what it has allocated."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    limit_bytes = total_bytes * get_gpu_memory_fraction(device)
    return min(limit_bytes, free_bytes + torch.cuda.memory_reserved(device))


def get_available_gpu_bytes(device: torch.device) -> float:
    """Return the memory that this process may still allocate on `device`."""
    return get_usable_gpu_bytes(device) - torch.cuda.memory_allocated(device)


def is_out_of_memory_error(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation. Only CUDA's allocator has an exception class for that."""
    if isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def retain_freed_cpu_memory() -> None:
    """Stop glibc from unmapping each large freed tensor. The page faults on reallocation halve CPU throughput."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
