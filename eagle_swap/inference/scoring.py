"""Differentiable logits along responses to prompts that are already embedded."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..adapters import GenericRunner, ModelRunner, SharedPrefixPrompts
from .prefix_packing import PREFIX_SEGMENT_ID, forward_packed, pack_prompts

NO_TOKEN_IDS = torch.empty(0, dtype=torch.long)


class ResponseQuery(NamedTuple):
    """A prompt on one image, and the alternative responses along which logits are requested.

    Its logits have one row for the first token of all responses, then one after each token of each response.

    Attributes:
        image_index: The index in the `EncodedImages`.
        prompt: The question, without the chat template.
        responses: The token ids of each response, of shape `(token_count,)`. A response may be empty.
        response_prefix_ids: Tokens that precede every response and get no row.
    """

    image_index: int
    prompt: str
    responses: Sequence[Tensor] = ()
    response_prefix_ids: Tensor = NO_TOKEN_IDS


def normalize_first_token_logits(logits: Sequence[Tensor]) -> Tensor:
    """Return fp32 log-probabilities, `(query_count, vocabulary_size)`, from `logits` of queries without responses."""
    return torch.cat(list(logits)).float().log_softmax(dim=-1)


def build_continuation_query(
    image_index: int, prompt: str, continuations: Sequence[Tensor], response_prefix_ids: Tensor
) -> ResponseQuery:
    """Return the query whose logits `sum_token_log_probs` needs for the non-empty `continuations`."""
    # The last token of a continuation is predicted but is never an input, so a single token needs no suffix.
    return ResponseQuery(image_index, prompt, [ids[:-1] for ids in continuations], response_prefix_ids)


def sum_token_log_probs(logits: Tensor, continuations: Sequence[Tensor]) -> Tensor:
    """Return each continuation's log-probability in fp32, from the `logits` of `build_continuation_query`."""
    lengths = [len(ids) for ids in continuations]
    offsets = accumulate((length - 1 for length in lengths), initial=0)
    rows = [row for offset, length in zip(offsets, lengths) for row in (0, *range(offset + 1, offset + length))]
    log_probs = logits.float().log_softmax(dim=-1)[rows, torch.cat(list(continuations)).to(logits.device)]
    return torch.stack([token_log_probs.sum() for token_log_probs in log_probs.split(lengths)])


def compute_group_logits(
    runner: ModelRunner, groups: Sequence[SharedPrefixPrompts], queries: Sequence[ResponseQuery]
) -> list[Tensor]:
    """Return the logits of each of `queries`, whose prompts are the suffixes of `groups` in the same order."""
    if runner.supports_prefix_packing:
        return _compute_packed_logits(runner, groups, queries)
    prompts = [group._replace(suffixes=[suffix]) for group in groups for suffix in group.suffixes]
    if isinstance(runner, GenericRunner):
        return [_compute_host_logits(runner, prompt, query) for prompt, query in zip(prompts, queries)]
    return [
        _compute_padded_logits(runner, torch.cat([prompt.prefix, *prompt.suffixes]), query)
        for prompt, query in zip(prompts, queries)
    ]


def _compute_packed_logits(
    runner: ModelRunner, groups: Sequence[SharedPrefixPrompts], queries: Sequence[ResponseQuery]
) -> list[Tensor]:
    """Run one forward pass, in which each prompt continues its group's prefix and each response its prompt."""
    query_iterator = iter(queries)
    extended_groups, parent_indices, token_ranges = [], [], []
    for group_index, group in enumerate(groups):
        suffixes: list[Tensor] = []
        parents: list[int] = []
        for prompt, query in zip(group.suffixes, query_iterator):
            responses = [runner.embed_tokens(ids) for ids in query.responses if len(ids)]
            parents += [PREFIX_SEGMENT_ID, *[len(suffixes)] * len(responses)]
            suffixes.append(torch.cat([prompt, runner.embed_tokens(query.response_prefix_ids)]))
            prompt_end = len(group.prefix) + sum(map(len, suffixes))
            token_ranges.append((group_index, range(prompt_end - 1, prompt_end + sum(map(len, responses)))))
            suffixes += responses
        extended_groups.append(group._replace(suffixes=suffixes))
        parent_indices.append(parents)
    hidden_states = forward_packed(runner, pack_prompts(runner, extended_groups, parent_indices))
    group_indices, token_indices = torch.tensor([(row, index) for row, indices in token_ranges for index in indices]).T
    logits = runner.compute_logits(hidden_states[group_indices, token_indices])
    return list(logits.split([len(indices) for _, indices in token_ranges]))


def _compute_padded_logits(runner: ModelRunner, prompt: Tensor, query: ResponseQuery) -> Tensor:
    """Run one sequence per response after the embedded `prompt`. Right padding needs no mask under causality."""
    model = runner.language_model
    response_prefix = runner.embed_tokens(query.response_prefix_ids)
    suffixes = [runner.embed_tokens(ids) for ids in query.responses if len(ids)] or [response_prefix[:0]]
    is_encoder_decoder = model.config.is_encoder_decoder
    context = prompt
    if is_encoder_decoder:
        context = runner.embed_tokens(torch.tensor([model.config.decoder_start_token_id]))
    sequences = pad_sequence([torch.cat([context, response_prefix, suffix]) for suffix in suffixes], batch_first=True)
    start = len(context) + len(response_prefix) - 1
    if is_encoder_decoder:
        encoder_states = model.get_encoder()(inputs_embeds=prompt[None])[0].expand(len(sequences), -1, -1)
        outputs = model(encoder_outputs=(encoder_states,), decoder_inputs_embeds=sequences, use_cache=False)
        logits = outputs.logits[:, start:]
    else:
        logits = runner.compute_logits(runner.decoder(inputs_embeds=sequences, use_cache=False)[0][:, start:])
    return torch.cat([logits[0, :1], *(row[1 : 1 + len(suffix)] for row, suffix in zip(logits, suffixes))])


def _compute_host_logits(runner: GenericRunner, group: SharedPrefixPrompts, query: ResponseQuery) -> Tensor:
    """Call the host once per response, after the one prompt of `group`, which holds token ids."""
    response_prefix_ids = query.response_prefix_ids.cpu()
    responses = [ids.cpu() for ids in query.responses if len(ids)] or [NO_TOKEN_IDS]
    rows = [
        runner.compute_host_logits(group, torch.cat([response_prefix_ids, ids]))[len(response_prefix_ids) :]
        for ids in responses
    ]
    return torch.cat([rows[0][:1], *(row[1:] for row in rows)])
