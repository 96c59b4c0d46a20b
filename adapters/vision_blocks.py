"""Splits a host's own forward pass at the output of its vision blocks, by recording that output and replaying it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from .base import UnsupportedModelError
from .module_hooks import ForwardInterruptedError, override_forwards


@dataclass(frozen=True)
class VisionBlocks:
    """The transformer blocks of a vision module. *Features* are the outputs of those that the host reads.

    Features have shape `(token_count, len(feature_indices) * hidden_size)`, with the tokens of all images in order.

    Attributes:
        blocks: The blocks, in order.
        feature_indices: The blocks whose output reaches the language model other than through the next block.
        tuple_length: The length of the tuple that a block returns, or None if it returns a tensor.
    """

    blocks: Sequence[nn.Module]
    feature_indices: tuple[int, ...] = ()
    tuple_length: int | None = None

    @classmethod
    def trace(cls, blocks: Sequence[nn.Module], compute_decoder_inputs: Callable[[], list[Tensor]]) -> VisionBlocks:
        """Find the blocks that the host reads: those whose output has a gradient once no block depends on its input.

        Args:
            blocks: The blocks, of which only the first is run.
            compute_decoder_inputs: Runs the host on one image, and returns the tensors that its decoder would get.

        Raises:
            UnsupportedModelError: If a block does not run exactly once, or no gradient reaches any block.
        """
        traced = cls(blocks)
        first_forward = blocks[0].forward
        outputs: list[tuple[int, Tensor]] = []

        def return_leaf(index: int, *args: Any, **kwargs: Any) -> Any:
            nonlocal traced
            if index == 0 and isinstance(output := first_forward(*args, **kwargs), tuple):
                traced = cls(blocks, tuple_length=len(output))
            outputs.append((index, _get_block_input(args, kwargs).detach().clone().requires_grad_()))
            return traced._wrap_output(outputs[-1][1])

        with torch.inference_mode(False), torch.enable_grad(), traced._replace_blocks(return_leaf):
            sums = [tensor.sum() for tensor in compute_decoder_inputs() if tensor.requires_grad]
            indices, leaves = [index for index, _ in outputs], [leaf for _, leaf in outputs]
            if not indices or indices != list(range(len(indices))):
                raise UnsupportedModelError(
                    f"its {len(blocks)} vision blocks must each run once per image, but ran {len(indices)} times in all"
                )
            if not sums:
                raise UnsupportedModelError("no gradient flows from its language model to its vision blocks")
            gradients = torch.autograd.grad(sums, leaves, allow_unused=True)
        return replace(traced, feature_indices=tuple(index for index in indices if gradients[index] is not None))

    def record_features(self, run_host: Callable[[], object]) -> Tensor:
        """Return the features that `run_host` computes, differentiably. It is interrupted after the last of them.

        Raises:
            UnsupportedModelError: If the blocks change the shape of their input.
        """
        features: list[Tensor] = []
        input_shapes: list[torch.Size] = []

        def record_input(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            input_shapes.append(_get_block_input(args, kwargs).shape)

        def record_output(index: int, _module: nn.Module, _args: object, output: Any) -> None:
            hidden_states = output if self.tuple_length is None else output[0]
            if hidden_states.shape != input_shapes[-1]:
                raise UnsupportedModelError(
                    f"The vision blocks must keep the shape of their input, {tuple(input_shapes[-1])}, but block "
                    f"{index} returns {tuple(hidden_states.shape)}. This architecture needs its own `ModelRunner`."
                )
            features.append(hidden_states.flatten(0, -2))
            if index == self.feature_indices[-1]:
                raise ForwardInterruptedError

        with suppress(ForwardInterruptedError), ExitStack() as stack:
            stack.enter_context(self.blocks[0].register_forward_pre_hook(record_input, with_kwargs=True))
            for index in self.feature_indices:
                stack.enter_context(self.blocks[index].register_forward_hook(partial(record_output, index)))
            run_host()
        return torch.cat([block_features.to(features[-1].device) for block_features in features], dim=-1)

    @contextmanager
    def replay_features(self, features: Tensor) -> Iterator[None]:
        """Make the blocks return consecutive tokens of `features`, differentiably, without computing anything.

        Raises:
            ConfigError: If the host reads more tokens than `features` has, or tokens of another size.
        """
        remaining_tokens = dict(zip(self.feature_indices, features.chunk(len(self.feature_indices), dim=-1)))

        def return_features(index: int, *args: Any, **kwargs: Any) -> Any:
            if index not in remaining_tokens:
                return self._return_input(*args, **kwargs)
            inputs, tokens = _get_block_input(args, kwargs), remaining_tokens[index]
            token_count = inputs.shape[:-1].numel()
            if len(tokens) < token_count or tokens.shape[-1] != inputs.shape[-1]:
                raise ConfigError(
                    f"The host reads {token_count} tokens of size {inputs.shape[-1]} from each of the vision blocks "
                    f"{list(self.feature_indices)}, but the features have shape {tuple(features.shape)}. They must "
                    "come from `encode_images` of this host, which losses on masks or text embeddings do not use."
                )
            remaining_tokens[index] = tokens[token_count:]
            return self._wrap_output(tokens[:token_count].to(inputs).contiguous().view(inputs.shape))

        with self._replace_blocks(return_features):
            yield

    def count_calls(self, run_host: Callable[[], object]) -> int:
        """Return how often `run_host` calls the first block. No block computes anything."""
        calls: list[None] = []
        with self.skip_blocks(), self.blocks[0].register_forward_hook(lambda *_: calls.append(None)):
            run_host()
        return len(calls)

    def skip_blocks(self) -> AbstractContextManager[None]:
        """Return a context in which each block returns its input."""
        return self._replace_blocks(lambda _index, *args, **kwargs: self._return_input(*args, **kwargs))

    def _replace_blocks(self, forward: Callable[..., Any]) -> AbstractContextManager[None]:
        """Replace each block with `forward`, whose first argument is the block's index."""
        return override_forwards({block: partial(forward, index) for index, block in enumerate(self.blocks)})

    def _return_input(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrap_output(_get_block_input(args, kwargs))

    def _wrap_output(self, hidden_states: Tensor) -> Any:
        return hidden_states if self.tuple_length is None else (hidden_states, *[None] * (self.tuple_length - 1))


def _get_block_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else next(iter(kwargs.values()))
