"""Saliency maps of a class name over an image, before and after the swap."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...data import CropTransform, load_image
from ...tower import CLIP_MEAN, CLIP_STD, PreprocessingConfig
from ...utils import logger
from .evaluation import Evaluation

_IMAGE_SIZE = 256
_MAX_GRID_SIZE = 12
_MAP_COUNT_BY_OUTCOME = {"fixed": 2, "broken": 1}
_OVERLAY_COLOR = np.array([255, 70, 20])


class SaliencyProvider(NamedTuple):
    """An evaluator's saliency method.

    Attributes:
        compute_maps: Maps an image path and a class name to the saliency before and after, each `(patch_count,)`.
        resize_mode: How the model makes the image square.
        description: What the saliency measures, for the report.
    """

    compute_maps: Callable[[Path, str], list[np.ndarray]]
    resize_mode: str
    description: str


class SaliencyMaps(NamedTuple):
    """Each of `rows` is an example with three images: the input, the overlay before and the overlay after."""

    rows: list[tuple[dict[str, Any], list[Image.Image]]]
    description: str


def draw_saliency_maps(evaluation: Evaluation, provider: SaliencyProvider | None) -> SaliencyMaps:
    """Draw the maps of the first fixed and broken examples. Draws none without `provider`, or if out of GPU memory."""
    if provider is None:
        return SaliencyMaps([], "")
    preprocessing = PreprocessingConfig(_IMAGE_SIZE, provider.resize_mode, CLIP_MEAN, CLIP_STD)
    rows = []
    for example in _select_examples(evaluation):
        image_path = Path(example["photos"][0])
        image = load_image(image_path)
        pixels = CropTransform.from_resize_mode(image.size, provider.resize_mode).transform_image(image, preprocessing)
        try:
            maps = [_upsample_map(saliency) for saliency in provider.compute_maps(image_path, example["word"])]
        except torch.cuda.OutOfMemoryError:
            logger.warning("The report has no saliency maps: they need more GPU memory than generation does.")
            return SaliencyMaps([], provider.description)
        shared_scale = max(max(saliency.max() for saliency in maps), 1e-12)
        overlays = [_draw_overlay(pixels, saliency / shared_scale) for saliency in maps]
        rows.append((example, [Image.fromarray(pixels), *overlays]))
    return SaliencyMaps(rows, provider.description)


def _select_examples(evaluation: Evaluation) -> list[dict[str, Any]]:
    examples = [example for example in evaluation.examples or () if example["word"]]
    selected_examples = []
    for outcome, count in _MAP_COUNT_BY_OUTCOME.items():
        selected_examples += [example for example in examples if example["outcome"] == outcome][:count]
    return selected_examples


def _upsample_map(saliency: np.ndarray) -> np.ndarray:
    """Resize `(patch_count,)` to the image size, through a coarse grid because single patches are noisy."""
    grid_size = round(len(saliency) ** 0.5)
    image = Image.fromarray(np.nan_to_num(saliency).reshape(grid_size, grid_size).astype(np.float32))
    coarse_image = image.resize((min(grid_size, _MAX_GRID_SIZE),) * 2, Image.Resampling.BILINEAR)
    return np.asarray(coarse_image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC)).clip(min=0)


def _draw_overlay(pixels: np.ndarray, saliency: np.ndarray) -> Image.Image:
    grayscale = 0.7 * pixels.mean(axis=2, keepdims=True)
    opacity = 0.85 * saliency[..., None]
    return Image.fromarray(((1 - opacity) * grayscale + opacity * _OVERLAY_COLOR).astype(np.uint8))
