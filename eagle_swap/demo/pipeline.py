"""Runs `eagle-swap demo`: generates scenes, trains a tower, swaps it in and evaluates it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path

from ..adapters import YES_NO_TEMPLATE
from ..evaluate import Evaluation, evaluate_pope
from ..files import check_output_available, new_folder
from ..swap import swap_on_disk
from ..train import TrainResult, train
from ..utils import PathLike, logger, require_packages
from .figure import write_summary_figure
from .scenes import write_scenes

# The number of scenes in each split.
SCENES = {"train": 12, "val": 10, "test": 12}
# Half of the classes. The tower's pass dominates the cost of a scene, so each has as many questions as possible.
SHAPE_COUNT = 6
# The default recipe, with more steps than its batch size would give on so few scenes.
RECIPE_OVERRIDES = {"batch": 2}


@dataclass(frozen=True)
class DemoResult:
    """The result of training, the POPE evaluation on the test scenes, and the paths of what the demo wrote."""

    training: TrainResult
    evaluation: Evaluation
    figure: Path
    tower: Path
    model: Path
    report: Path


def run_demo(
    out: PathLike | None = None,
    model: PathLike = "smolvlm-256m",
    device: str | None = None,
    precision: str | None = None,
) -> DemoResult:
    """Fine-tune a host's tower on synthetic scenes, swap it in, and evaluate it on held-out scenes.

    Args:
        out: A new directory. Defaults to `eagle-demo`, with a numeric suffix if that exists.
        model: The host.
        device: Such as `cpu` or `cuda:1`. Defaults to a GPU if there is one.
        precision: As for `train`.

    Raises:
        OutputError: If `out` exists and is not empty.
    """
    require_packages("The demo", "transformers", "timm", "pycocotools", "matplotlib")
    output_directory = _find_default_output_directory() if out is None else Path(out)
    check_output_available(output_directory, is_directory=True)
    scene_directory = output_directory / "scenes"
    tower_path = output_directory / "eagle.pt"
    answer_directory = output_directory / "answers"
    figure_path = output_directory / "what-changed.png"

    logger.info(f"1/4 Generating scenes of simple shapes, in {scene_directory}")
    with new_folder(scene_directory) as temp_path:
        for split_name, scene_count in SCENES.items():
            write_scenes(temp_path, split_name, scene_count, shape_count=SHAPE_COUNT)

    logger.info("2/4 Fine-tuning the tower")
    training = train(
        model,
        scene_directory / "train.json",
        tower_path,
        val=scene_directory / "val.json",
        overrides=RECIPE_OVERRIDES,
        tiles=False,
        device=device,
        precision=precision,
    )

    logger.info("3/4 Swapping it in")
    swap_result = swap_on_disk(model, tower_path, output_directory / "model", tiles=False)

    logger.info("4/4 Evaluating on held-out scenes")
    questions_path = scene_directory / "test-questions.jsonl"
    image_directory = scene_directory / "images"
    evaluation = evaluate_pope(
        model,
        questions_path,
        image_directory,
        tower_path,
        out=answer_directory,
        # With the default template the host often answers with a shape's name, and a gain could be one of form.
        prompt_template=YES_NO_TEMPLATE,
        tiles=False,
        device=device,
        precision=precision,
    )
    write_summary_figure(figure_path, evaluation, questions_path, image_directory, answer_directory)
    return DemoResult(training, evaluation, figure_path, tower_path, swap_result.out, answer_directory / "report.html")


def _find_default_output_directory() -> Path:
    suffixes = itertools.chain([""], (f"-{index}" for index in itertools.count(2)))
    candidates = (Path(f"eagle-demo{suffix}") for suffix in suffixes)
    return next(path for path in candidates if not path.exists())
