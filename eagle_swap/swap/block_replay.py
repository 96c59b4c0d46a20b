"""Records the outputs of a loaded tower's blocks and replays them, so that unchanged blocks run once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..adapters import GenericRunner, ModelRunner, override_forwards

# The output of each call of a block, by the block's index.
BlockOutputs = dict[int, list[Any]]
_PROBE_IMAGE_SIZE = (64, 64)


@contextmanager
def record_outputs(blocks: Sequence[nn.Module], feature_blocks: Iterable[int]) -> Iterator[BlockOutputs]:
    """Yield a dictionary that receives what `replay_outputs` needs to skip `blocks`, the leading blocks of a tower.

    That is the output of the last of them, and of those whose index is in `feature_blocks`.
    """
    outputs: BlockOutputs = {index: [] for index in (*feature_blocks, len(blocks) - 1) if 0 <= index < len(blocks)}
    with ExitStack() as stack:
        for index, block_outputs in outputs.items():
            stack.enter_context(blocks[index].register_forward_hook(partial(_append_output, block_outputs)))
        yield outputs


@contextmanager
def replay_outputs(blocks: Sequence[nn.Module], outputs: BlockOutputs) -> Iterator[None]:
    """Make the nth call of each block return its nth recorded output. A block without any returns the last block's."""
    forwards = {
        block: partial(_get_next_output, iter(outputs.get(index, outputs[len(blocks) - 1])))
        for index, block in enumerate(blocks)
    }
    with override_forwards(forwards):
        yield


@torch.no_grad()
def find_feature_blocks(runner: ModelRunner, blocks: Sequence[nn.Module]) -> list[int]:
    """Return the indices of the blocks whose output reaches `runner.encode_images` other than through the next block.

    The tower runs once on a small image. Each block's output is then replaced by NaN, while all blocks are replayed.
    """
    if isinstance(runner, GenericRunner):  # it has traced the host already
        return list(runner.vision_blocks.feature_indices)
    images = [runner.preprocess_image(Image.new("RGB", _PROBE_IMAGE_SIZE), split_tiles=False)]
    with record_outputs(blocks, range(len(blocks))) as outputs:
        runner.encode_images(images)
    feature_blocks = []
    for index, block_outputs in outputs.items():
        with replay_outputs(blocks, {**outputs, index: list(map(_fill_with_nan, block_outputs))}):
            if runner.encode_images(images).hidden_states[0].isnan().any():
                feature_blocks.append(index)
    return feature_blocks


def _append_output(outputs: list[Any], _module: nn.Module, _inputs: Any, output: Any) -> None:
    outputs.append(output)


def _get_next_output(outputs: Iterator[Any], *_args: Any, **_kwargs: Any) -> Any:
    return next(outputs)


def _fill_with_nan(output: Any) -> Any:
    if isinstance(output, Tensor):
        return torch.full_like(output, torch.nan)
    return (_fill_with_nan(output[0]), *output[1:])
