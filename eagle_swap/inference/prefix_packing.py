"""Packs prompts that share a prefix into one sequence. A suffix attends only to itself and what it continues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ..adapters import ModelRunner, PrefixContext, SharedPrefixPrompts

PREFIX_SEGMENT_ID, PADDING_SEGMENT_ID = -1, -2


class PackedPrompts(NamedTuple):
    """A right-padded batch with one prompt group per row.

    Attributes:
        inputs_embeds: Shape `(group_count, sequence_length, hidden_size)`.
        position_ids: Shape `(group_count, sequence_length)`, after a dimension of 3 for multimodal RoPE. Every suffix
            continues from the end of the prefix.
        segment_ids: `(group_count, sequence_length)`: each token's suffix index, `PREFIX_SEGMENT_ID` or
            `PADDING_SEGMENT_ID`.
        token_offsets: The same shape: each token's index in its own prompt, by which sliding windows are measured.
        last_token_indices: For each group, the index of the last token of each suffix.
        contexts: Each group's context.
        parent_segment_ids: Like `segment_ids`: the suffix that each token's suffix continues, or `PREFIX_SEGMENT_ID`.
    """

    inputs_embeds: Tensor
    position_ids: Tensor
    segment_ids: Tensor
    token_offsets: Tensor
    last_token_indices: list[list[int]]
    contexts: list[PrefixContext | None]
    parent_segment_ids: Tensor


def pack_prompts(
    runner: ModelRunner, groups: Sequence[SharedPrefixPrompts], parent_indices: Sequence[Sequence[int]] | None = None
) -> PackedPrompts:
    """Concatenate the prefix and the suffixes of each group, and pad the groups to one length.

    Args:
        runner: The host.
        groups: One row each.
        parent_indices: For each suffix of each group, `PREFIX_SEGMENT_ID` or the index of an earlier suffix that it
            continues. That suffix must follow the prefix directly, as all do by default.
    """
    position_ids, segment_ids, parent_segment_ids, token_offsets, last_token_indices = [], [], [], [], []
    for group_index, group in enumerate(groups):
        prefix_length, suffix_lengths = len(group.prefix), [len(suffix) for suffix in group.suffixes]
        parents = parent_indices[group_index] if parent_indices else [PREFIX_SEGMENT_ID] * len(suffix_lengths)
        lengths = torch.tensor([prefix_length, *suffix_lengths])
        segment_ids.append(torch.arange(PREFIX_SEGMENT_ID, len(suffix_lengths)).repeat_interleave(lengths))
        parent_segment_ids.append(torch.tensor([PREFIX_SEGMENT_ID, *parents]).repeat_interleave(lengths))
        starts = [prefix_length + (0 if parent == PREFIX_SEGMENT_ID else suffix_lengths[parent]) for parent in parents]
        suffix_offsets = (start + torch.arange(length) for start, length in zip(starts, suffix_lengths))
        token_offsets.append(torch.cat([torch.arange(prefix_length), *suffix_offsets]))
        positions = _build_position_ids(runner, group, int(token_offsets[-1].max()) + 1)
        position_ids.append(positions[..., token_offsets[-1]].movedim(-1, 0))
        last_token_indices.append((lengths.cumsum(0)[1:] - 1).tolist())
    inputs_embeds = pad_sequence([torch.cat([group.prefix, *group.suffixes]) for group in groups], batch_first=True)
    return PackedPrompts(
        inputs_embeds,
        pad_sequence(position_ids, batch_first=True).movedim((0, 1), (-2, -1)).to(inputs_embeds.device),
        pad_sequence(segment_ids, batch_first=True, padding_value=PADDING_SEGMENT_ID).to(inputs_embeds.device),
        pad_sequence(token_offsets, batch_first=True).to(inputs_embeds.device),
        last_token_indices,
        [group.context for group in groups],
        pad_sequence(parent_segment_ids, batch_first=True, padding_value=PREFIX_SEGMENT_ID).to(inputs_embeds.device),
    )


def build_attention_mask(
    runner: ModelRunner,
    segment_ids: Tensor,
    token_offsets: Tensor,
    query_length: int,
    contexts: Sequence[PrefixContext | None] = (),
    parent_segment_ids: Tensor | None = None,
) -> Tensor | dict[str, Tensor]:
    """Return the `attention_mask` of `runner.forward_decoder` for the last `query_length` tokens.

    The other arguments are as in `PackedPrompts`. With the optional ones, the queries must be all tokens.
    """
    key_segments, query_segments = segment_ids[:, None, :], segment_ids[:, -query_length:, None]
    indices = torch.arange(segment_ids.shape[1], device=segment_ids.device)
    is_causal = indices <= indices[-query_length:, None]
    is_visible = (key_segments == PREFIX_SEGMENT_ID) | (key_segments == query_segments)
    if parent_segment_ids is not None:
        is_visible |= key_segments == parent_segment_ids[:, :, None]
    is_visible &= is_causal
    masks = {}
    for layer_type, window in runner.attention_windows.items():
        is_hidden = ~is_visible
        if window is not None:
            is_hidden |= token_offsets[:, None, :] <= token_offsets[:, -query_length:, None] - window
        for row, context in zip(is_hidden, contexts):
            if context and (host_mask := context.attention_masks.get(layer_type)) is not None:
                row[: len(host_mask), : len(host_mask)] = ~host_mask
        mask = torch.zeros(is_hidden.shape, dtype=runner.dtype, device=segment_ids.device)
        masks[layer_type] = mask.masked_fill_(is_hidden, torch.finfo(runner.dtype).min)[:, None]
    return masks if len(masks) > 1 else masks.popitem()[1]


def forward_packed(runner: ModelRunner, packed: PackedPrompts, cache: Any = None) -> Tensor:
    """Return the decoder's last hidden states, `(group_count, sequence_length, hidden_size)`."""
    sequence_length = packed.segment_ids.shape[1]
    mask = build_attention_mask(
        runner, packed.segment_ids, packed.token_offsets, sequence_length, packed.contexts, packed.parent_segment_ids
    )
    deepstack_kwargs = _build_deepstack_kwargs(packed.contexts, sequence_length)
    return runner.forward_decoder(packed.inputs_embeds, mask, packed.position_ids, cache, **deepstack_kwargs)


def _build_position_ids(runner: ModelRunner, group: SharedPrefixPrompts, sequence_length: int) -> Tensor:
    """Return the position ids of at least the first `sequence_length` tokens of a prompt in `group`."""
    if group.context is None:
        return runner.build_position_ids(group.image, sequence_length)
    known_ids = group.context.position_ids
    steps = torch.arange(max(0, sequence_length - known_ids.shape[-1])) + 1
    return torch.cat([known_ids, known_ids[..., -1:] + steps], dim=-1)


def _build_deepstack_kwargs(contexts: Sequence[PrefixContext | None], sequence_length: int) -> dict[str, Any]:
    """Return the arguments with which the decoder adds features of inner vision blocks, if the host has them."""
    masks = [context.image_token_mask for context in contexts if context and context.image_token_mask is not None]
    if not masks:
        return {}
    features_by_layer = zip(*(context.deepstack_features for context in contexts if context))
    return {
        "visual_pos_masks": torch.stack([functional.pad(mask, (0, sequence_length - len(mask))) for mask in masks]),
        "deepstack_visual_embeds": [torch.cat(features) for features in features_by_layer],
    }
