"""The process group that `torchrun` or `accelerate launch` starts, and its collectives."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Callable, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from ..errors import ConfigError, EagleError
from ..utils import logger
from .sharding import BlockSharder

_Value = TypeVar("_Value")
_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank in the default process group. With a `world_size` of 1, no method communicates.

    Attributes:
        cpu_group: The gloo group through which Python values are exchanged, so that doing so never waits for a GPU.
            None if that is the default group.
        block_sharder: Holds the sharded blocks. Every collective first serves the other processes' requests for them.
    """

    rank: int = 0
    world_size: int = 1
    cpu_group: Any = field(default=None, compare=False, repr=False)
    block_sharder: BlockSharder = field(default_factory=BlockSharder, compare=False, repr=False)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def select_shard(self, items: Sequence[_Value]) -> Sequence[_Value]:
        """Return this process's slice of `items`. The slices of all ranks, concatenated in order, are `items`."""
        start, end = (math.ceil(len(items) * rank / self.world_size) for rank in (self.rank, self.rank + 1))
        return items[start:end]

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` in place with that of the main process, and return it."""
        if self.world_size > 1:
            self.block_sharder.serve_requests()
            distributed.broadcast(tensor, 0)
        return tensor

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return the JSON `value` of every process, in rank order, without pickling. A tuple may arrive as a list."""
        if self.world_size == 1:
            return [value]
        self.block_sharder.serve_requests()
        payload = json.dumps(value).encode()
        max_size = torch.tensor([len(payload)])
        distributed.all_reduce(max_size, distributed.ReduceOp.MAX, self.cpu_group)
        local_bytes = torch.frombuffer(bytearray(payload.ljust(int(max_size))), dtype=torch.uint8)
        gathered_bytes = [torch.empty_like(local_bytes) for _ in range(self.world_size)]
        distributed.all_gather(gathered_bytes, local_bytes, self.cpu_group)
        return [json.loads(process_bytes.numpy().tobytes()) for process_bytes in gathered_bytes]

    def all_gather_object(self, value: _Value) -> list[_Value]:
        """Return the picklable `value` of every process, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            self.block_sharder.serve_requests()
            distributed.all_gather_object(values, value, self.cpu_group)
        return values

    def run_on_main_process(self, function: Callable[[], _Value]) -> _Value:
        """Call `function` on the main process only. Every process returns its result or raises its `EagleError`."""
        outcome: Any = None
        if self.is_main_process:
            try:
                outcome = function()
            except EagleError as error:
                outcome = error
        outcome = self.all_gather_object(outcome)[0]
        if isinstance(outcome, EagleError):
            raise outcome
        return outcome


def select_backend(uses_gpu: bool) -> str:
    """Return the `backend` of a process group that serves CPU tensors and, with `uses_gpu`, also CUDA tensors."""
    return "cpu:gloo,cuda:nccl" if uses_gpu else "gloo"


@contextmanager
def init_distributed(device: str | None) -> Iterator[tuple[DistributedContext, str | None]]:
    """Join the launcher's process group, if there is one. Inside the block, only the main process logs progress.

    Yields:
        The context, and `device`, replaced by the GPU of the local rank if it does not name a specific device.

    Raises:
        ConfigError: If there are several processes, and `device` is not one that each can have for itself.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(), device
        return
    if device not in (None, "cuda", "cpu"):
        raise ConfigError(
            f"With {os.environ['WORLD_SIZE']} processes, --device must be cuda or cpu, not {device!r}. Each process "
            "takes the GPU of its local rank; select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    uses_gpu = device in (None, "cuda") and torch.cuda.is_available()
    if uses_gpu:
        local_rank, gpu_count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpu_count:
            raise ConfigError(
                f"LOCAL_RANK is {local_rank}, but the number of visible GPUs is {gpu_count}. Start at most one process "
                "per GPU, or check CUDA_VISIBLE_DEVICES."
            )
        device = f"cuda:{local_rank}"
        torch.cuda.set_device(device)
    # With this variable, transformers loads weights on the main process only, but every process reads and checks them.
    if "FSDP_CPU_RAM_EFFICIENT_LOADING" in os.environ:
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    was_initialized = distributed.is_initialized()
    if not was_initialized:
        distributed.init_process_group(select_backend(uses_gpu), timeout=_TIMEOUT)
    cpu_group = None if "gloo" in distributed.get_backend() else distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    distributed_context = DistributedContext(
        distributed.get_rank(), distributed.get_world_size(), cpu_group, BlockSharder(cpu_group)
    )
    previous_level = logger.level
    if not distributed_context.is_main_process:
        logger.setLevel("ERROR")
    # Destroying an NCCL group waits for the other processes. If only this one failed, they are blocked in a collective,
    # so it must exit instead: the launcher then stops them.
    can_destroy_group = not uses_gpu
    try:
        yield distributed_context, device
        can_destroy_group = True
    finally:
        logger.setLevel(previous_level)
        if not was_initialized and can_destroy_group:
            distributed.destroy_process_group()
        elif cpu_group is not None:
            distributed.destroy_process_group(cpu_group)
