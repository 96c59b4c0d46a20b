"""The device and dtype of a run, and the defaults that depend on them."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ConfigError
from ..utils import (
    count_available_cores,
    cpu_supports_bf16,
    cpu_supports_fp16,
    create_autocast,
    format_count,
    summarize_exception,
)
from .memory import retain_freed_cpu_memory

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_LOADER_WORKERS = 12


@dataclass(frozen=True)
class DeviceConfig:
    """Where, and in which precision, a run computes.

    Attributes:
        device: The device of this process.
        dtype: The autocast dtype. `torch.float32` disables autocast.
        low_memory: Whether to reduce memory use at the cost of speed (`--lean`).
        is_sharded: Whether a host of transformers is split over all GPUs (`--device auto`).
    """

    device: torch.device
    dtype: torch.dtype
    low_memory: bool = False
    is_sharded: bool = False

    @classmethod
    def from_options(
        cls, device: str | None = None, precision: str | None = None, low_memory: bool = False
    ) -> DeviceConfig:
        """Resolve `--device` and `--precision`. The defaults are a GPU if there is one, and bf16 if it is supported.

        Raises:
            ConfigError: If `device` is unavailable, or `precision` is unknown or unsupported.
        """
        is_sharded = device == "auto" and torch.cuda.device_count() > 1
        device = None if device == "auto" else device
        try:
            resolved_device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ConfigError(f"Cannot use the device {device!r}: {summarize_exception(error)}") from error
        if precision is None:
            precision = "bf16" if _supports_bf16(resolved_device) else "fp32"
        if precision not in PRECISIONS:
            raise ConfigError(f"`precision` must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
        if precision == "fp16" and resolved_device.type == "cpu" and not cpu_supports_fp16():
            raise ConfigError("`precision` is fp16, which the installed torch does not run on a CPU. Use fp32 or bf16.")
        if resolved_device.type == "cpu" and not low_memory:
            retain_freed_cpu_memory()
        return cls(resolved_device, PRECISIONS[precision], low_memory, is_sharded)

    @property
    def precision(self) -> str:
        """The name of `dtype`, as `--precision` spells it."""
        return next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def uses_fused_attention(self) -> bool:
        """False in half precision on a CPU, where plain matrix products are faster, forward and backward."""
        return self.device.type != "cpu" or self.dtype == torch.float32

    @property
    def num_workers(self) -> int:
        """The number of data loader workers. It is 0 on a CPU, where they would compete with the model for cores."""
        if not self.is_gpu:
            return 0
        cores_per_process = count_available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(_MAX_LOADER_WORKERS, max(1, cores_per_process - 2))

    def get_inference_batch_size(self, token_count: int) -> int:
        """Return a batch size that saturates the device without gradients, at `token_count` tokens per image."""
        token_budget = 16_384 if self.is_gpu else 2048
        if self.low_memory:
            token_budget //= 4
        return max(1, token_budget // token_count)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for `dtype`."""
        return create_autocast(self.device, self.dtype)

    def synchronize(self) -> None:
        """Wait for all queued GPU kernels. Does nothing on other devices."""
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

    def __str__(self) -> str:
        if self.device.type == "cpu":
            name = format_count(torch.get_num_threads(), "CPU thread")
        else:
            name = torch.cuda.get_device_name(self.device) if self.is_gpu else self.device.type
        return f"{name}, {self.precision}"


def _supports_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and cpu_supports_bf16()
