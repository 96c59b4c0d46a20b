"""Generates synthetic scenes, with their COCO annotations and POPE questions."""

from __future__ import annotations

import colorsys
import json
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from .shapes import SHAPES, Polygon

IMAGE_SIZE = 512
_SUPERSAMPLING_FACTOR = 2
_BACKGROUND_LINE_COUNT = 25
_RADIUS_RANGE_BY_GRID_SIZE = {2: (85, 106), 3: (28, 60)}


class Scene(NamedTuple):
    """An image, and the polygons of each class in it, in pixels."""

    image: Image.Image
    polygons_by_class: dict[str, list[Polygon]]


def draw_scene(seed: str, grid_size: int = 3, shape_count: int = 3) -> Scene:
    """Draw `shape_count` shapes of distinct classes over random lines, each in one cell of a square grid."""
    rng = random.Random(seed)
    image = Image.new("RGB", (IMAGE_SIZE * _SUPERSAMPLING_FACTOR,) * 2, _sample_color(rng, 0.15, 0.95))
    draw = ImageDraw.Draw(image)
    for _ in range(_BACKGROUND_LINE_COUNT):
        endpoints = [rng.uniform(0, image.width) for _ in range(4)]
        draw.line(endpoints, _sample_color(rng, 0.3, 0.85), rng.randint(2, 8))
    class_names = rng.sample(sorted(SHAPES), shape_count)
    cell_indices = rng.sample(range(grid_size**2), shape_count)
    polygons_by_class = {}
    for class_name, cell_index in zip(class_names, cell_indices):
        radius = rng.uniform(*_RADIUS_RANGE_BY_GRID_SIZE[grid_size])
        angle = rng.uniform(-0.35, 0.35)
        color = _sample_color(rng, 0.85, 0.7)
        max_offset = IMAGE_SIZE / grid_size / 2 - 1.2 * radius
        center_x, center_y = (
            (index + 0.5) * IMAGE_SIZE / grid_size + rng.uniform(-max_offset, max_offset)
            for index in divmod(cell_index, grid_size)
        )
        cos, sin = radius * math.cos(angle), radius * math.sin(angle)
        polygons_by_class[class_name] = [
            [(center_x + x * cos - y * sin, center_y + x * sin + y * cos) for x, y in polygon]
            for polygon in SHAPES[class_name]
        ]
        for polygon in polygons_by_class[class_name]:
            draw.polygon([(x * _SUPERSAMPLING_FACTOR, y * _SUPERSAMPLING_FACTOR) for x, y in polygon], color)
    return Scene(image.reduce(_SUPERSAMPLING_FACTOR), polygons_by_class)


def write_scenes(
    folder: Path, name: str, count: int, across: int = 3, *, shape_count: int | None = None
) -> tuple[Path, Path]:
    """Write scenes with their annotations, and one question on each present class and on as many absent ones.

    Args:
        folder: The output directory. Images are written to its subdirectory `images`.
        name: The prefix of all file names. It also seeds the scenes.
        count: The number of scenes.
        across: The grid size: 2 or 3.
        shape_count: The number of shapes in a scene, at most one per cell and at most 6. Defaults to `across`.

    Returns:
        The COCO file `<name>.json` and the POPE file `<name>-questions.jsonl`.
    """
    shape_count = shape_count or across
    image_directory = folder / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    classes = sorted(SHAPES)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    questions: list[dict[str, Any]] = []
    for image_id in range(count):
        file_name = f"{name}-{image_id:03}.png"
        image, polygons_by_class = draw_scene(file_name, across, shape_count)
        image.save(image_directory / file_name, compress_level=1)
        images.append({"id": image_id, "file_name": file_name, "width": IMAGE_SIZE, "height": IMAGE_SIZE})
        for class_name, polygons in polygons_by_class.items():
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": image_id,
                    "category_id": classes.index(class_name),
                    "iscrowd": 0,
                    "segmentation": [[round(value, 1) for point in polygon for value in point] for polygon in polygons],
                }
            )
        absent_classes = [class_name for class_name in classes if class_name not in polygons_by_class]
        for class_name in [*polygons_by_class, *random.Random(file_name).sample(absent_classes, shape_count)]:
            questions.append(
                {
                    "question_id": len(questions) + 1,
                    "image": file_name,
                    "text": f"Is there a {class_name} in the image?",
                    "label": "yes" if class_name in polygons_by_class else "no",
                }
            )
    categories = [{"id": label, "name": class_name} for label, class_name in enumerate(classes)]
    annotation_path = folder / f"{name}.json"
    annotation_path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    questions_path = folder / f"{name}-questions.jsonl"
    questions_path.write_text("".join(json.dumps(question) + "\n" for question in questions))
    return annotation_path, questions_path


def _sample_color(rng: random.Random, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(rng.random(), saturation, value))
