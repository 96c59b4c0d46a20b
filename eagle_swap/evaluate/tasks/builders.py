"""Builds each benchmark's task from named options, for the `eval` commands, the `evaluate_*` functions and suites."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

import numpy as np

from ...data import AnnotatedImageDataset, check_class_count, load_image_folder, open_masks, read_coco
from ...errors import ConfigError, DataError
from ...utils import PathLike
from ..metrics.llm_judge import LlmJudge
from .amber import AmberTask
from .base import Task
from .chair import DEFAULT_PROMPT, ChairTask
from .limit import select_items
from .merlim import MerlimTask
from .mmvp import MmvpTask
from .pope import PopeTask, describe_question_files
from .pope_generation import DEFAULT_IMAGE_COUNT, generate_questions
from .pope_io import read_questions
from .vqa import VqaTask

_TYPES_BY_ANNOTATION: dict[str, tuple[str, tuple[type, ...]]] = {
    "PathLike": ("a path", (str, os.PathLike)),
    "str": ("text", (str,)),
    "int": ("an integer", (int, np.integer)),
}


def build_task(
    name: str, options: Mapping[str, Any], *, limit: int | None = None, base_directory: Path | None = None
) -> Any:
    """Read a benchmark's files, and return its task. Only the task of a tower benchmark imports torch.

    Args:
        name: A subcommand of `eval`.
        options: The benchmark's own options, by the keywords of its `evaluate_*` function. None selects a default.
        limit: The value of `--limit`.
        base_directory: What relative paths in `options` are relative to. Defaults to the working directory.

    Returns:
        A `GenerationTask` or an `EmbeddingTask`.

    Raises:
        ConfigError: If `name` is unknown, or an option is unknown, missing or of the wrong type.
        DataError: If a file is missing or malformed.
    """
    if name not in _BUILDERS:
        raise ConfigError(f"There is no benchmark {name!r}. Choose one of: {', '.join(_BUILDERS)}.")
    _, *parameters = inspect.signature(_BUILDERS[name]).parameters.values()
    annotations = {parameter.name: parameter.annotation.removesuffix(" | None") for parameter in parameters}
    arguments = {}
    for option, value in options.items():
        keyword = str(option).replace("-", "_")
        if keyword not in annotations:
            raise ConfigError(f"{name} has no option `{option}`. Its options are: {', '.join(annotations)}.")
        if value is None:
            continue
        description, types = _TYPES_BY_ANNOTATION[annotations[keyword]]
        if isinstance(value, bool) or not isinstance(value, types):
            raise ConfigError(f"`{option}` of {name} must be {description}, not {repr(value)[:80]}.")
        is_relocated = base_directory is not None and annotations[keyword] == "PathLike"
        arguments[keyword] = Path(str(base_directory), os.path.expanduser(str(value))) if is_relocated else value
    required_names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    if missing_names := [keyword for keyword in required_names if keyword not in arguments]:
        raise ConfigError(f"{name} needs {' and '.join(f'`{keyword}`' for keyword in missing_names)}. Pass a path.")
    return _BUILDERS[name](limit, **arguments)


def _build_pope(
    limit: int | None,
    questions: PathLike | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    data: PathLike | None = None,
    photos: int | None = None,
) -> Task:
    if data is not None and questions is None:
        if labels is not None:
            raise ConfigError("`labels` belongs to a question file, and `data` has its own labels. Omit --labels.")
        dataset = open_masks(data, images, "labels" if Path(data).suffix.lower() == ".json" else "masks")
        generated = generate_questions(dataset, DEFAULT_IMAGE_COUNT if photos is None else photos)
        return PopeTask(generated, dataset.root, {"data": dataset.name}, limit)
    if questions is None or data is not None:
        raise ConfigError(
            f"pope needs exactly one of `questions` and `data`, but has {'neither' if data is None else 'both'}. Pass "
            "a question file as --questions, or a labelled dataset as --data."
        )
    if images is None:
        raise ConfigError("pope needs `images` with `questions`. Pass the directory of the images as --images.")
    if photos is not None:
        raise ConfigError("`photos` applies to `data`. To run a part of a question file, pass --limit.")
    return PopeTask(read_questions(questions, labels), Path(images), describe_question_files(questions, labels), limit)


def _build_vqa(
    limit: int | None, questions: PathLike, images: PathLike | None = None, labels: PathLike | None = None
) -> Task:
    return VqaTask(questions, images, labels, limit)


def _build_amber(
    limit: int | None, questions: PathLike, images: PathLike, labels: PathLike | None = None, part: str | None = None
) -> Task:
    return AmberTask.from_files(questions, images, labels, part, limit)


def _build_mmvp(
    limit: int | None,
    questions: PathLike,
    images: PathLike | None = None,
    judge: str | None = None,
    judge_model: str | None = None,
) -> Task:
    return MmvpTask(questions, images, LlmJudge.from_options(judge, judge_model), limit)


def _build_merlim(
    limit: int | None,
    questions: PathLike,
    data: PathLike,
    images: PathLike,
    synonyms: PathLike,
    photos: int | None = None,
) -> Task:
    return MerlimTask(questions, data, synonyms, Path(images), photos, limit=limit)


def _build_chair(
    limit: int | None,
    data: PathLike,
    synonyms: PathLike,
    images: PathLike | None = None,
    captions: PathLike | None = None,
    photos: int = 500,
    prompt: str = DEFAULT_PROMPT,
) -> Task:
    dataset = read_coco(Path(data), images, "labels")
    image_indices = dataset.select_by_hash(np.arange(len(dataset.files)), photos)
    image_indices, settings = _limit_images(dataset, image_indices, limit)
    return _add_settings(ChairTask(dataset, image_indices.tolist(), synonyms, captions, prompt), settings)


def _build_masks(
    limit: int | None, data: PathLike, images: PathLike | None = None, mask_orientation: str | None = None
) -> Task:
    dataset = open_masks(data, images, mask_orientation=mask_orientation)
    check_class_count(dataset, dataset.with_masks())
    image_indices, settings = _limit_images(dataset, dataset.with_masks(), limit)
    dataset.validate_images(image_indices)
    from .mask_accuracy import MaskAccuracyTask

    return _add_settings(MaskAccuracyTask(dataset, image_indices), settings)


def _build_false_positives(
    limit: int | None, data: PathLike, images: PathLike | None = None, templates: PathLike | None = None
) -> Task:
    dataset = read_coco(Path(data), images, "labels")
    if not len(dataset.with_masks()):
        raise DataError(f"{data} has no image with an annotation.")
    image_indices, settings = _limit_images(dataset, dataset.with_masks(), limit)
    dataset.validate_images(image_indices)
    from ...base_model import CLASS_PROMPT_TEMPLATE
    from .zero_shot import FalsePositiveTask, read_templates

    prompt_templates = [CLASS_PROMPT_TEMPLATE] if templates is None else read_templates(templates)
    return _add_settings(FalsePositiveTask(dataset, image_indices, prompt_templates), settings)


def _build_zero_shot(
    limit: int | None,
    data: PathLike,
    labels: PathLike | None = None,
    class_names: PathLike | None = None,
    templates: PathLike | None = None,
    per_class: int | None = None,
) -> Task:
    dataset, settings = _limit_image_folder(load_image_folder(Path(data), labels, class_names, per_class), limit)
    dataset.validate_images(np.arange(len(dataset.files)))
    from .zero_shot import ZeroShotTask, load_clip_templates, read_templates

    prompt_templates = load_clip_templates() if templates is None else read_templates(templates)
    return _add_settings(ZeroShotTask(dataset, prompt_templates), settings)


def _build_linear_probe(
    limit: int | None, train: PathLike, data: PathLike, labels: PathLike | None = None, per_class: int | None = None
) -> Task:
    train_dataset = load_image_folder(Path(train), per_class=per_class)
    test_dataset, settings = _limit_image_folder(load_image_folder(Path(data), labels), limit)
    from .linear_probe import LinearProbeTask

    return _add_settings(LinearProbeTask(train_dataset, test_dataset), settings)


def _build_mmvp_vlm(limit: int | None, questions: PathLike, images: PathLike | None = None) -> Task:
    from .mmvp_vlm import MmvpVlmTask

    return MmvpVlmTask(questions, images, limit)


def _limit_images(
    dataset: AnnotatedImageDataset, image_indices: np.ndarray, limit: int | None
) -> tuple[np.ndarray, dict[str, int]]:
    selection = select_items(dataset.files[image_indices].tolist(), limit)
    return image_indices[selection.indices], selection.settings


def _limit_image_folder(
    dataset: AnnotatedImageDataset, limit: int | None
) -> tuple[AnnotatedImageDataset, dict[str, int]]:
    """Keep every class, and the selected images. `dataset` has one annotation per image."""
    indices, settings = select_items(dataset.files.tolist(), limit)
    limited_dataset = replace(
        dataset,
        files=dataset.files[indices],
        labels=dataset.labels[indices],
        has_mask=dataset.has_mask[indices],
        annotation_offsets=np.arange(len(indices) + 1),
    )
    return limited_dataset, settings


def _add_settings(task: Task, settings: Mapping[str, Any]) -> Task:
    task.settings.update(settings)
    return task


# The first parameter of a builder is `limit`. The others are the options, and their annotations are checked.
_BUILDERS: dict[str, Callable[..., Task]] = {
    "pope": _build_pope,
    "vqa": _build_vqa,
    "amber": _build_amber,
    "mmvp": _build_mmvp,
    "merlim": _build_merlim,
    "chair": _build_chair,
    "masks": _build_masks,
    "false-positives": _build_false_positives,
    "zero-shot": _build_zero_shot,
    "linear-probe": _build_linear_probe,
    "mmvp-vlm": _build_mmvp_vlm,
}
