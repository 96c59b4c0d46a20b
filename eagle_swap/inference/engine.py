"""The inference interface: `generate` and `compute_log_probs`, batched under a token budget."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters import EncodedImages, GenericRunner, ModelRunner, ProcessedImage, SharedPrefixPrompts
from ..data import load_image
from ..errors import ConfigError, DataError
from ..runtime import get_available_gpu_bytes
from .generation import TextGenerator
from .outputs import GenerationOutput
from .sampling import GumbelSampler
from .scoring import (
    NO_TOKEN_IDS,
    ResponseQuery,
    build_continuation_query,
    compute_group_logits,
    normalize_first_token_logits,
    sum_token_log_probs,
)

MAX_PROMPT_CHARACTERS = 20_000
_CPU_TOKEN_BUDGET = 4096
# A GPU's throughput does not increase beyond this many tokens per batch.
_MAX_GPU_TOKEN_BUDGET = 32_768
# Bounds the pixels and hidden states that are held at once, as a multiple of `image_batch_size`.
_MAX_TILE_COUNT_FACTOR = 8


@dataclass(frozen=True)
class InferenceConfig:
    """Everything that determines an answer, besides the model, the image and the prompt.

    Attributes:
        tiles: Whether the processor may split an image into tiles.
        decoding: `greedy`, or `host` for the arguments with which the host's authors generate.
        max_new_tokens: The maximum length of an answer.
    """

    tiles: bool = True
    decoding: str = "greedy"
    max_new_tokens: int = 32

    def __post_init__(self) -> None:
        if self.decoding not in ("greedy", "host"):
            raise ConfigError(f"`decoding` must be greedy or host, not {self.decoding!r}.")
        if self.max_new_tokens < 1:
            raise ConfigError(f"`max_new_tokens` must be at least 1, not {self.max_new_tokens}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of `run.json` and `result.json`."""
        return {"tiles": self.tiles, "decoding": self.decoding, "max_new_tokens": self.max_new_tokens}


class RequestBatch(NamedTuple):
    """Some images, the prompts on each, and the indices of all those prompts among the requests."""

    images: list[ProcessedImage]
    prompts: list[list[str]]
    request_indices: list[int]


class InferenceEngine:
    """Runs prompts on a loaded host. Each image is encoded once, and memory does not grow with the image count.

    Args:
        runner: The host.
        config: Tiling and decoding. Defaults to `InferenceConfig()`.
        token_budget: The maximum padded size of a generation batch. Defaults to what suits the device.
        max_group_size: The maximum number of prompts that are packed after one prefix.
    """

    def __init__(
        self,
        runner: ModelRunner,
        config: InferenceConfig | None = None,
        *,
        token_budget: int | None = None,
        max_group_size: int = 16,
    ) -> None:
        self.runner = runner
        self.config = config or InferenceConfig()
        self.generator = TextGenerator(runner, self.config.max_new_tokens, self.config.decoding)
        self.max_group_size = max_group_size
        is_gpu = runner.device.type == "cuda"
        self.image_batch_size = 32 if is_gpu else 16
        self.token_budget = token_budget or (_compute_gpu_token_budget(runner) if is_gpu else _CPU_TOKEN_BUDGET)
        self.reader_thread_count = min(8, os.cpu_count() or 1) if is_gpu else 1

    @torch.no_grad()
    def generate(self, encoded: EncodedImages, prompts: Sequence[Sequence[str]]) -> list[GenerationOutput]:
        """Generate an answer to every prompt.

        Args:
            encoded: The tower's output, from `runner.encode_images` or from a tower under training.
            prompts: For each image, the questions on it, without the chat template.

        Returns:
            One output per prompt, ordered by image and then by prompt.
        """
        _check_one_per_image(encoded, prompts=prompts)
        chunks = [
            (image_index, questions[start : start + self.max_group_size])
            for image_index, questions in enumerate(prompts)
            for start in range(0, len(questions), self.max_group_size)
        ]

        def iter_groups() -> Iterator[SharedPrefixPrompts]:
            for start in range(0, len(chunks), self.image_batch_size):
                indices, chunk_prompts = zip(*chunks[start : start + self.image_batch_size])
                yield from self._build_groups(
                    encoded.select(indices), chunk_prompts, self.generator.uses_prefix_packing
                )

        return [output for batch in self._split_by_token_budget(iter_groups()) for output in self.generator(batch)]

    @torch.no_grad()
    def sample_responses(
        self, encoded: EncodedImages, prompts: Sequence[str], seeds: Sequence[int], temperature: float
    ) -> list[GenerationOutput]:
        """Sample one response per image from the full vocabulary. It does not depend on the other images.

        Args:
            encoded: The tower's output.
            prompts: One question per image, without the chat template.
            seeds: One seed per image. The global random state is neither read nor changed.
            temperature: The divisor of the logits.

        Raises:
            ConfigError: If an argument does not have one entry per image, `temperature` is not above 0, or the
                config's `decoding` is not `greedy`.
        """
        _check_one_per_image(encoded, prompts=prompts, seeds=seeds)
        if self.config.decoding != "greedy":
            raise ConfigError(f"`sample_responses` needs `decoding` greedy, not {self.config.decoding!r}.")
        groups = self._build_groups(encoded, [[prompt] for prompt in prompts])
        outputs: list[GenerationOutput] = []
        for batch in self._split_by_token_budget(groups):
            outputs += self.generator(batch, GumbelSampler(temperature, seeds[len(outputs) :]))
        return outputs

    def compute_query_logits(self, encoded: EncodedImages, queries: Sequence[ResponseQuery]) -> list[Tensor]:
        """Compute logits along given responses, differentiably with respect to `encoded.hidden_states`.

        Where the host allows it, this is one forward pass, in which all queries on an image share its prefix.

        Args:
            encoded: The tower's output. An image without a query is skipped.
            queries: At least one, in any order.

        Returns:
            For each query, shape `(1 + total_response_length, vocabulary_size)`.
        """
        indices_by_image: dict[int, list[int]] = {}
        for index, query in enumerate(queries):
            indices_by_image.setdefault(query.image_index, []).append(index)
        prompts = [[queries[index].prompt for index in indices] for indices in indices_by_image.values()]
        groups = self._build_groups(encoded.select(list(indices_by_image)), prompts)
        order = [index for indices in indices_by_image.values() for index in indices]
        logits = dict(zip(order, compute_group_logits(self.runner, groups, [queries[index] for index in order])))
        return [logits[index] for index in range(len(queries))]

    def compute_log_probs(
        self,
        encoded: EncodedImages,
        prompts: Sequence[str],
        continuations: Sequence[Sequence[Tensor]],
        *,
        response_prefix_ids: Tensor | None = None,
    ) -> list[Tensor]:
        """Compute the log-probability of continuations, differentiably with respect to `encoded.hidden_states`.

        Args:
            encoded: The tower's output.
            prompts: One question per image, without the chat template.
            continuations: For each image, the token ids of each continuation, of shape `(token_count,)`.
            response_prefix_ids: Tokens that start every response and are not scored.

        Returns:
            For each image, the sums of token log-probabilities in fp32, of shape `(continuation_count,)`.

        Raises:
            ConfigError: If an argument does not have one entry per image, or a continuation has no token.
        """
        _check_one_per_image(encoded, prompts=prompts, continuations=continuations)
        if not all(len(candidates) and all(map(len, candidates)) for candidates in continuations):
            raise ConfigError(
                "`continuations` must have at least one continuation per image, each of at least 1 token."
            )
        prefix_ids = NO_TOKEN_IDS if response_prefix_ids is None else response_prefix_ids
        queries = [build_continuation_query(i, prompts[i], continuations[i], prefix_ids) for i in range(len(encoded))]
        return list(map(sum_token_log_probs, self.compute_query_logits(encoded, queries), continuations))

    def compute_first_token_log_probs(self, encoded: EncodedImages, prompts: Sequence[Sequence[str]]) -> Tensor:
        """Return the differentiable distribution of each answer's first token, `(prompt_count, vocabulary_size)`.

        The arguments and the order are those of `generate`.
        """
        _check_one_per_image(encoded, prompts=prompts)
        queries = [ResponseQuery(index, prompt) for index, questions in enumerate(prompts) for prompt in questions]
        return normalize_first_token_logits(self.compute_query_logits(encoded, queries))

    def generate_for_paths(self, requests: Sequence[tuple[Path, str]]) -> list[GenerationOutput]:
        """Return the answer to each pair of image path and prompt, in order."""
        outputs: dict[int, GenerationOutput] = {}
        for batch in self.iter_batches(requests, range(len(requests))):
            outputs.update(self.generate_batch(batch))
        return [outputs[index] for index in range(len(requests))]

    def iter_batches(self, requests: Sequence[tuple[Path, str]], indices: Iterable[int]) -> Iterator[RequestBatch]:
        """Group the `requests` at `indices` by image, and yield them with their preprocessed images.

        Raises:
            DataError: If a prompt is longer than `MAX_PROMPT_CHARACTERS`, or an image cannot be read.
        """
        indices_by_path: dict[Path, list[int]] = {}
        for index in indices:
            image_path, prompt = requests[index]
            if len(prompt) > MAX_PROMPT_CHARACTERS:
                raise DataError(
                    f"A prompt on {image_path} has {len(prompt):,} characters, past the limit of "
                    f"{MAX_PROMPT_CHARACTERS:,}."
                )
            indices_by_path.setdefault(image_path, []).append(index)
        prompts_by_path = {path: [requests[index][1] for index in row] for path, row in indices_by_path.items()}
        for images in self._iter_image_batches(prompts_by_path):
            yield RequestBatch(
                list(images.values()),
                [prompts_by_path[path] for path in images],
                [index for path in images for index in indices_by_path[path]],
            )

    @torch.no_grad()
    def generate_batch(self, batch: RequestBatch) -> dict[int, GenerationOutput]:
        """Encode the images of `batch` with the host's current tower, and return the outputs by request index."""
        return dict(zip(batch.request_indices, self.generate(self.runner.encode_images(batch.images), batch.prompts)))

    def _build_groups(
        self, encoded: EncodedImages, prompts: Sequence[Sequence[str]], allows_packing: bool = True
    ) -> list[SharedPrefixPrompts]:
        """Return embedded prompts, or token ids for a generic host that is to run its own decoder call."""
        runner = self.runner
        if isinstance(runner, GenericRunner) and not (allows_packing and runner.supports_prefix_packing):
            return runner.tokenize_prompt_groups(encoded, prompts)
        return runner.build_prompt_groups(encoded, prompts)

    def _split_by_token_budget(self, groups: Iterable[SharedPrefixPrompts]) -> Iterator[list[SharedPrefixPrompts]]:
        """Yield batches whose padded size, answers included, is within `token_budget`."""
        if not self.generator.uses_prefix_packing:
            groups = (group._replace(suffixes=[suffix]) for group in groups for suffix in group.suffixes)
        beam_count = self.runner.generation_kwargs.get("num_beams", 1) if self.config.decoding == "host" else 1
        batch: list[SharedPrefixPrompts] = []
        max_length = 0
        for group in groups:
            suffix_length = sum(len(suffix) + self.config.max_new_tokens for suffix in group.suffixes)
            length = beam_count * (len(group.prefix) + suffix_length)
            exceeds_budget = max(max_length, length) * (len(batch) + 1) > self.token_budget
            if batch and (exceeds_budget or not self._can_batch(batch[0], group)):
                yield batch
                batch, max_length = [], 0
            batch.append(group)
            max_length = max(max_length, length)
        if batch:
            yield batch

    def _can_batch(self, first: SharedPrefixPrompts, second: SharedPrefixPrompts) -> bool:
        return self.generator.uses_prefix_packing or self.runner.can_batch(first.image, second.image)

    def _iter_image_batches(self, prompts_by_path: dict[Path, list[str]]) -> Iterator[dict[Path, ProcessedImage]]:
        """Yield at least `image_batch_size` tiles at a time, and more while their prompts fit in `token_budget`.

        A decoding step takes nearly as long for few images as for many, so long answers need the larger batches.
        """
        batch: dict[Path, ProcessedImage] = {}
        tile_count = max_length = 0
        for image_path, image in self._iter_processed_images(list(prompts_by_path)):
            added_length = self.runner.query_token_count + self.config.max_new_tokens
            suffixes = map(self.runner.tokenize_suffix, prompts_by_path[image_path])
            length = len(image.prefix_ids) + sum(len(suffix_ids) + added_length for suffix_ids in suffixes)
            exceeds_budget = max(max_length, length) * (len(batch) + 1) > self.token_budget
            if tile_count >= self.image_batch_size * (1 if exceeds_budget else _MAX_TILE_COUNT_FACTOR):
                yield batch
                batch, tile_count, max_length = {}, 0, 0
            batch[image_path] = image
            tile_count, max_length = tile_count + image.tile_count, max(max_length, length)
        if batch:
            yield batch

    def _iter_processed_images(self, image_paths: list[Path]) -> Iterator[tuple[Path, ProcessedImage]]:
        """Yield the images in order, while threads prefetch the next `image_batch_size`."""
        with ThreadPoolExecutor(self.reader_thread_count) as executor:
            pending: deque[Future[ProcessedImage]] = deque()
            for index, image_path in enumerate(image_paths):
                for next_path in image_paths[index + len(pending) : index + self.image_batch_size + 1]:
                    pending.append(executor.submit(self._load_processed_image, next_path))
                yield image_path, pending.popleft().result()

    def _load_processed_image(self, image_path: Path) -> ProcessedImage:
        return self.runner.preprocess_image(load_image(image_path), split_tiles=self.config.tiles)


def _check_one_per_image(encoded: EncodedImages, **arguments: Sequence[object]) -> None:
    for name, values in arguments.items():
        if len(values) != len(encoded):
            raise ConfigError(f"`{name}` must have one entry for each of {len(encoded)} images, but has {len(values)}.")


def _compute_gpu_token_budget(runner: ModelRunner) -> int:
    """Let the key-value cache use a third of the memory that this process may still allocate."""
    config = runner.language_config
    bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * torch.finfo(runner.dtype).bits // 8
    return max(1, min(_MAX_GPU_TOKEN_BUDGET, int(get_available_gpu_bytes(runner.device)) // 3 // bytes_per_token))
