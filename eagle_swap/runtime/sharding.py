"""Shards frozen blocks with FSDP2, for processes that do not run the same sequence of passes.

Every process must take part in the all-gather of a block. But captions differ in length, a loss may skip a sample,
and validation shards are uneven. So the processes agree on the next block before each all-gather, through the CPU
process group. A process that does not need that block takes part, and discards the result.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from ..errors import ConfigError
from ..utils import count_tensor_bytes, is_dtensor

_NO_REQUEST = torch.iinfo(torch.int64).max


def import_fsdp2(remedy: str) -> Any:
    """Return `torch.distributed.fsdp`. If torch is too old for it, raise a `ConfigError` that suggests `remedy`."""
    from torch.distributed import fsdp

    if not hasattr(fsdp, "fully_shard") or "ignored_params" not in inspect.signature(fsdp.fully_shard).parameters:
        raise ConfigError(f"Sharding needs FSDP2 of torch 2.7 or later. {remedy}, or upgrade torch.")
    return fsdp


class BlockSharder:
    """Holds the sharded blocks of all frozen models of a run, and orders their all-gathers.

    Args:
        cpu_group: A gloo process group of all processes, or None if that is the default group.
    """

    def __init__(self, cpu_group: Any = None) -> None:
        self.cpu_group = cpu_group
        self._roots: list[Any] = []
        self._blocks: list[Any] = []

    @property
    def has_blocks(self) -> bool:
        return bool(self._blocks)

    def shard_blocks(self, root: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Move this process's shard of each block to `device`. Every process must make the same calls.

        Args:
            root: The module whose `forward` calls the blocks. Its other parameters are not sharded.
            blocks: Frozen submodules of `root`, in the order of execution.
            device: This process's device.

        Raises:
            ConfigError: If torch lacks FSDP2.
        """
        fully_shard = import_fsdp2("Pass --no-shard-host").fully_shard
        mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
        block_parameters = {parameter for block in blocks for parameter in block.parameters()}
        replicated_parameters = set(root.parameters()) - block_parameters
        for block in blocks:
            sharded_block: Any = fully_shard(block, mesh=mesh, reshard_after_forward=True)
            # The default prefetch follows this process's earlier passes, which the other processes do not know.
            sharded_block.set_modules_to_backward_prefetch([sharded_block])
            block_index = len(self._blocks)
            block.register_forward_pre_hook(partial(self._request_for_forward, block_index), prepend=True)
            block.register_forward_hook(partial(self._register_backward_request, block_index), prepend=True)
            self._blocks.append(block)
        self._roots.append(fully_shard(root, mesh=mesh, ignored_params=replicated_parameters))

    def serve_requests(self) -> None:
        """Take part in the all-gathers of other processes, until every process has called this method."""
        if self._blocks:
            self._serve_until(_NO_REQUEST)

    def reset(self) -> None:
        """Release the blocks that a pass held when it raised an exception."""
        for root in self._roots:
            if hasattr(root, "reset_iter_state"):
                root.reset_iter_state()
        for block in self._blocks:
            block.reshard()

    def _request_for_forward(self, block_index: int, _block: nn.Module, _inputs: Any) -> None:
        self._request_block(block_index, block_index)

    def _register_backward_request(self, block_index: int, _block: nn.Module, _inputs: Any, outputs: Any) -> None:
        def request_for_backward(_gradient: Tensor) -> None:
            self._request_block(block_index, 2 * len(self._blocks) - 1 - block_index)

        for output in outputs if isinstance(outputs, (tuple, list)) else (outputs,):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(request_for_backward)

    def _request_block(self, block_index: int, request: int) -> None:
        """Return once all processes are about to all-gather the block, which FSDP's own hook then does."""
        parameters = list(self._blocks[block_index].parameters())
        if not is_dtensor(parameters[0]):  # already gathered
            return
        # An all-gather that runs out of memory would block the other processes, so its two buffers are tried first.
        byte_count = sum(map(count_tensor_bytes, parameters))
        torch.empty(2 * byte_count, dtype=torch.uint8, device=parameters[0].device)
        self._serve_until(request)

    def _serve_until(self, request: int) -> None:
        """Serve the lowest request of all processes until it is `request`.

        Requests number the blocks forward and then backward. Forward passes therefore go first, and processes that
        wait for a backward pass start it together.
        """
        block_count = len(self._blocks)
        while True:
            requests = torch.tensor([request], device="cpu")
            distributed.all_reduce(requests, distributed.ReduceOp.MIN, self.cpu_group)
            lowest_request = int(requests)
            if lowest_request == request:
                return
            block = self._blocks[min(lowest_request, 2 * block_count - 1 - lowest_request)]
            block.reshard()  # FSDP would skip the all-gather of a block that a backward pass has left gathered
            block.unshard()
            block.reshard()
