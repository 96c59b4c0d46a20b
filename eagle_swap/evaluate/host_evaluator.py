"""Runs generation tasks on a loaded host, with its current tower and with each candidate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..adapters import EncodedImages, ModelRunner, find_host
from ..data import load_image
from ..errors import ConfigError
from ..inference import ClassNameScorer, GenerationOutput, InferenceConfig, InferenceEngine, RequestBatch
from ..runtime import DeviceConfig, DistributedContext
from ..swap import HostTiling, LoadedHost, SwapOperation, WeightSwitcher
from ..tower import Provenance
from ..utils import create_progress_bar, logger
from .candidates import BASELINE_KEY, CandidateTower
from .evaluator import Evaluator
from .prediction_store import AnswersByIndex, PredictionStore
from .reporting.evaluation import Evaluation
from .reporting.heatmaps import SaliencyProvider
from .reporting.paper_results import get_paper_results
from .run_config import build_run_configs
from .tasks.base import GenerationRequest, GenerationTask
from .view import describe_view, detect_runner_tiling, select_view

_SALIENCY_DESCRIPTION = (
    "An approximation. Bright patches make the host more likely to generate the word: to first order, its "
    "log-probability falls if that patch of the tower's output is replaced by the image's mean patch."
)


@dataclass(frozen=True)
class GenerationOptions:
    """The options of a `HostEvaluator`. Where one is None, each task uses its default.

    Attributes:
        tiles: Whether the processor may split an image into tiles. Defaults to the result of `select_view`.
        decoding: `greedy`, or `host` for the arguments with which the host's authors generate.
        max_new_tokens: The maximum length of an answer.
        prompt_template: Text that contains `{question}`.

    Raises:
        ConfigError: If a value is invalid.
    """

    tiles: bool | None = None
    decoding: str = "greedy"
    max_new_tokens: int | None = None
    prompt_template: str | None = None

    def __post_init__(self) -> None:
        self.build_inference_config(GenerationTask.max_new_tokens)  # validates the values before a model is loaded
        if self.prompt_template is not None and "{question}" not in self.prompt_template:
            raise ConfigError(
                f"`prompt_template` {self.prompt_template!r} has no {{question}} in it. Add it where the question goes."
            )

    def build_inference_config(self, default_max_new_tokens: int) -> InferenceConfig:
        max_new_tokens = default_max_new_tokens if self.max_new_tokens is None else self.max_new_tokens
        return InferenceConfig(self.tiles is not False, self.decoding, max_new_tokens)


class HostInfo(NamedTuple):
    """What a result records about a host, and the provenances from `list_host_provenances`.

    `tiling` is the processor's setting as it was loaded, and defaults to its current one.
    """

    name: str
    codebase: str
    resize_mode: str
    provenances: Sequence[Provenance | None] = ()
    tiling: HostTiling | None = None


class HostEvaluator(Evaluator):
    """Runs generation tasks on a loaded host. The host's weights are unchanged between calls.

    Args:
        runner: The host.
        options: Tiling, decoding and the prompt template.
        candidates: The towers to compare with the host's, from `open_candidates`.
        swaps: Each candidate's swap, by key, into the checkpoint that the host was loaded from. Defaults to swaps
            into the loaded tower.
        host_info: Defaults to the model's class name, with no record of training images.
        distributed_context: The processes among which the images are sharded. Defaults to this one alone.

    Attributes:
        options: The options, with `tiles` set to the selected view.
        view_note: The description of that view, or None for a host that never tiles.

    Raises:
        ConfigError: If the candidates record different views, and `options` selects none.
        IncompatibleTowerError: If a candidate cannot be swapped into the host.
    """

    task_class = GenerationTask

    def __init__(
        self,
        runner: ModelRunner,
        options: GenerationOptions | None = None,
        *,
        candidates: Sequence[CandidateTower] = (),
        swaps: Mapping[str, SwapOperation] | None = None,
        host_info: HostInfo | None = None,
        distributed_context: DistributedContext | None = None,
    ) -> None:
        if host_info is None:
            host, adapter = find_host(runner.model)
            host_info = HostInfo(type(host).__name__, adapter.codebase, runner.resize_mode)
        if swaps is None:
            swaps = {
                key: SwapOperation(tower, LoadedHost(runner.model).get_original_tower(), blend, False)
                for key, tower, blend in candidates
            }
        super().__init__(candidates, host_info.provenances)
        self.runner = runner
        options = options or GenerationOptions()
        tiling = detect_runner_tiling(runner)
        if options.tiles is False and tiling is HostTiling.ALWAYS:
            raise ConfigError(
                f"`tiles` is False (--no-tiles), but {host_info.name} always splits images into tiles. Omit --no-tiles."
            )
        self._is_tiling_disabled = tiling is HostTiling.DISABLED
        tiles = select_view(options.tiles, candidates, tiling) and not self._is_tiling_disabled
        self.options = replace(options, tiles=tiles)
        self._host_tiling = host_info.tiling or tiling
        self.view_note = describe_view(tiles, self._host_tiling)
        self.host_info = host_info
        self.distributed_context = distributed_context or DistributedContext()
        self.precision = DeviceConfig(runner.device, runner.dtype).precision
        self.weight_switcher = WeightSwitcher.from_swaps(runner.model, swaps, original_key=BASELINE_KEY, runner=runner)
        self._swap_notes = list(dict.fromkeys(note for swap in swaps.values() for note in swap.notes))
        self._engines: dict[InferenceConfig, InferenceEngine] = {}

    @property
    def view_caveat(self) -> str | None:
        """The sentence that restricts a verdict, if the host's processor has another view than this run."""
        if self.view_note is None or self.options.tiles == self._host_tiling.tiles:
            return None
        setting = "enabled" if self.options.tiles else "disabled"
        return f"This holds only with tiling {setting}, which is not the host's setting."

    def evaluate(self, task: GenerationTask, *, output_directory: Path | None = None) -> Evaluation:
        """Implement `Evaluator.evaluate`. With `output_directory`, answers are saved there and resumed from there."""
        answers = self.generate_answers(self.build_requests(task), self.get_engine(task), output_directory)
        return self.distributed_context.run_on_main_process(partial(self._score_answers, task, answers))

    def get_engine(self, task: GenerationTask | None = None) -> InferenceEngine:
        """Return the engine for `task`. Its token budget is set from the free memory at the first call."""
        config = self.options.build_inference_config((task or GenerationTask).max_new_tokens)
        if config not in self._engines:
            self._engines[config] = InferenceEngine(self.runner, config)
        return self._engines[config]

    def build_requests(self, task: GenerationTask) -> list[GenerationRequest]:
        """Return the requests of `task` with the prompt template applied."""
        template = self._get_prompt_template(task)
        return [request._replace(prompt=task.apply_prompt_template(request, template)) for request in task.requests]

    def generate_answers(
        self, requests: Sequence[GenerationRequest], engine: InferenceEngine, output_directory: Path | None = None
    ) -> dict[str, list[GenerationOutput]]:
        """Return, on every process, each tower's answers to `requests` by the tower's key.

        Args:
            requests: The prompts and their images.
            engine: From `get_engine`.
            output_directory: Where answers are saved after each batch. Those that it already has are reused.

        Raises:
            ConfigError: If `output_directory` holds the answers of a different run.
        """
        context = self.distributed_context
        answers: dict[str, AnswersByIndex] = {key: {} for key in self.weight_switcher.updates}
        store = None
        if output_directory is not None:
            store = PredictionStore(output_directory, requests, context.rank)
            answers = context.run_on_main_process(partial(self._resume_answers, store, engine))
            if answer_count := sum(map(len, answers.values())):
                logger.info(f"Resuming from {answer_count:,} answers in {output_directory}")
        for key, new_answers in self._iter_answers(requests, engine, self._shard_missing_indices(requests, answers)):
            answers[key].update(new_answers)
            if store:
                store.append_answers(key, new_answers)
        for process_answers in context.all_gather_object(answers):
            for key in answers:
                answers[key].update(process_answers[key])
        ordered_answers = {key: [answers[key][index] for index in range(len(requests))] for key in answers}
        if store and context.is_main_process:
            for key, tower_answers in ordered_answers.items():
                store.finalize_answers(key, tower_answers)
        return ordered_answers

    def generate_from_features(
        self, task: GenerationTask, batches: Iterable[tuple[EncodedImages, Sequence[Sequence[int]]]]
    ) -> list[GenerationOutput]:
        """Return the answers to `task` on images that another tower encoded, such as one under training.

        Args:
            task: Its image files are not read.
            batches: Encoded images, and for each image the indices of its requests, which order the result.
        """
        answers: AnswersByIndex = {}
        for encoded, request_indices in self._merge_batches(batches, self.get_engine(task).image_batch_size):
            answers.update(self.generate_for_images(task, encoded, request_indices))
        return [answers[index] for index in sorted(answers)]

    def generate_for_images(
        self, task: GenerationTask, encoded: EncodedImages, request_indices: Sequence[Sequence[int]]
    ) -> AnswersByIndex:
        """Return the answers on one batch of `generate_from_features`, by request index."""
        requests = self.build_requests(task)
        prompts = [[requests[index].prompt for index in indices] for indices in request_indices]
        answers = self.get_engine(task).generate(encoded.to(self.runner.pixel_dtype), prompts)
        return dict(zip((index for indices in request_indices for index in indices), answers))

    def build_saliency_provider(self) -> SaliencyProvider | None:
        """Return the source of a report's saliency maps, or None if the host's patches form no square grid."""
        if not self.runner.has_patch_grid:
            return None
        return SaliencyProvider(self.compute_saliency, self.host_info.resize_mode, _SALIENCY_DESCRIPTION)

    @torch.enable_grad()
    def compute_saliency(self, image_path: Path, word: str) -> list[np.ndarray]:
        """Return each patch's contribution to `word`, `(patch_count,)`, for the baseline and the first candidate."""
        image = self.runner.preprocess_image(load_image(image_path), split_tiles=False)
        scorer = ClassNameScorer(self.get_engine(), [word])

        def compute_patch_scores(_key: str) -> np.ndarray:
            hidden_states = self.runner.encode_images([image]).hidden_states[0].clone().requires_grad_()
            log_prob = scorer.compute_scores(EncodedImages([image], [hidden_states]), [[0]])[0].sum()
            (gradient,) = torch.autograd.grad(log_prob, hidden_states)
            patch_count = math.isqrt(hidden_states.shape[1]) ** 2
            patches = hidden_states[0, -patch_count:].detach().float()
            return (gradient[0, -patch_count:].float() * (patches - patches.mean(dim=0))).sum(dim=1).cpu().numpy()

        keys = list(self.weight_switcher.updates)[:2]
        return list(self.weight_switcher.run_per_candidate(keys, compute_patch_scores).values())

    def _get_prompt_template(self, task: GenerationTask) -> str:
        return self.options.prompt_template or task.get_prompt_template(self.runner.question_template)

    def _resume_answers(self, store: PredictionStore, engine: InferenceEngine) -> dict[str, AnswersByIndex]:
        run_configs = build_run_configs(engine, self.weight_switcher.updates, store.requests, self.precision)
        # Release 0.1.0 recorded `tiles` as True for a processor with tiling disabled. The model hash covers the view.
        return store.start_run(run_configs, ignored_keys=("tiles",) if self._is_tiling_disabled else ())

    def _shard_missing_indices(
        self, requests: Sequence[GenerationRequest], answers: Mapping[str, AnswersByIndex]
    ) -> dict[str, set[int]]:
        """Return, for each tower, the indices of the unanswered requests on this process's images."""
        missing_indices = {key: set(range(len(requests))) - answers[key].keys() for key in answers}
        all_indices = sorted(set().union(*missing_indices.values()))
        image_paths = list(dict.fromkeys(requests[index].image_path for index in all_indices))
        local_paths = set(image_paths[self.distributed_context.rank :: self.distributed_context.world_size])
        return {
            key: {index for index in indices if requests[index].image_path in local_paths}
            for key, indices in missing_indices.items()
        }

    def _iter_answers(
        self, requests: Sequence[GenerationRequest], engine: InferenceEngine, request_indices: Mapping[str, set[int]]
    ) -> Iterator[tuple[str, AnswersByIndex]]:
        """Yield, batch by batch, each tower's key and its answers to the requests at its `request_indices`."""

        def generate_batch(batch: RequestBatch, _key: str) -> AnswersByIndex:
            return engine.generate_batch(batch)

        prompts = [(request.image_path, request.prompt) for request in requests]
        with create_progress_bar("generating", sum(map(len, request_indices.values())), "answer") as progress:
            for batch in engine.iter_batches(prompts, sorted(set().union(*request_indices.values()))):
                keys = [key for key in request_indices if not request_indices[key].isdisjoint(batch.request_indices)]
                batch_answers = self.weight_switcher.run_per_candidate(keys, partial(generate_batch, batch))
                for key, answers in batch_answers.items():
                    new_answers = {index: answer for index, answer in answers.items() if index in request_indices[key]}
                    yield key, new_answers
                    progress.update(len(new_answers))

    def _merge_batches(
        self, batches: Iterable[tuple[EncodedImages, Sequence[Sequence[int]]]], min_tile_count: int
    ) -> Iterator[tuple[EncodedImages, list[Sequence[int]]]]:
        """Concatenate consecutive batches until they have `min_tile_count` tiles, cast for the host's projector."""
        images, hidden_states = [], []
        request_indices: list[Sequence[int]] = []
        for encoded, batch_indices in batches:
            images += encoded.images
            hidden_states += [hidden_state.to(self.runner.pixel_dtype) for hidden_state in encoded.hidden_states]
            request_indices += batch_indices
            if sum(image.tile_count for image in images) >= min_tile_count:
                yield EncodedImages(images, hidden_states), request_indices
                images, hidden_states, request_indices = [], [], []
        if images:
            yield EncodedImages(images, hidden_states), request_indices

    def _score_answers(self, task: GenerationTask, answers: Mapping[str, list[GenerationOutput]]) -> Evaluation:
        protocol = {
            "benchmark": task.name,
            "model": self.host_info.name,
            "codebase": self.host_info.codebase,
            **task.settings,
            "prompt_template": self._get_prompt_template(task),
            "fit": self.host_info.resize_mode,
            "precision": self.precision,
            **self.get_engine(task).config.to_dict(),
        }
        task = task.with_baseline(answers[BASELINE_KEY])
        evaluation = self._compare_results({key: task.score_answers(answers[key]) for key in answers}, protocol)
        for comparison in evaluation.list_comparisons():
            self._add_view_note(comparison)
        evaluation.notes += self._swap_notes
        for key, tower_answers in answers.items():
            if warning := task.get_parse_warnings(tower_answers):
                evaluation.notes.append(f"Of the answers {key}, {warning}.")
        differences = [*task.protocol_differences, *_list_protocol_differences(protocol)]
        evaluation.paper = get_paper_results(task.name, self.host_info.name, differences)
        return evaluation

    def _add_view_note(self, evaluation: Evaluation) -> None:
        """State the view in the notes, and also beside the verdict if the host's processor has the other one."""
        if self.view_note is None:
            return
        evaluation.notes.append(self.view_note)
        if evaluation.summary and self.view_caveat:
            evaluation.summary += f" {self.view_caveat}"


def _list_protocol_differences(protocol: Mapping[str, Any]) -> list[str]:
    differences = [
        f"The paper states no template or decoding. Here they are {protocol['prompt_template']!r} and "
        f"{protocol['decoding']}, up to {protocol['max_new_tokens']} tokens."
    ]
    if protocol["codebase"] == "transformers":
        crop_clause = ", which crops images where the original pads them" if protocol["fit"] == "crop" else ""
        differences.append(f"This is the host's port to transformers{crop_clause}.")
    return differences
