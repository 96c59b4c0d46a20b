"""`eagle-swap eval`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, TypedDict

import click

from ..utils import is_main_rank, logger
from . import options
from .output import CommandOutput, with_json_output
from .score import amber_options, build_evaluation_output, vqa_options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _CommonOptions(TypedDict):
    tower: tuple[str, ...]
    blend: tuple[float, ...]
    limit: int | None
    out: str | None
    force: bool
    device: str | None
    precision: str | None


class _HostOptions(_CommonOptions):
    """The values of `_host_options`, under the keywords of every generation task's function."""

    model: str
    tiles: bool | None
    prompt_template: str | None
    decoding: str
    max_new_tokens: int | None
    codebase: str | None
    model_base: str | None
    bits: int | None


class _TowerOptions(_CommonOptions):
    """The values of `_tower_options`, under the keywords of every embedding task's function."""

    base: str
    lender: str | None


def _log_start(run_benchmark: Callable[..., CommandOutput]) -> Callable[..., CommandOutput]:
    """Log one line before the benchmark's files are read and torch is imported."""

    @functools.wraps(run_benchmark)
    def run_logged(**parameters: Any) -> CommandOutput:
        if is_main_rank():
            model = parameters.get("model") or parameters.get("base")
            logger.info(f"Evaluating {model} on {click.get_current_context().info_name}")
        return run_benchmark(**parameters)

    return run_logged


_common_options = options.combine_options(
    click.option("--vit", "tower", multiple=True, help="A fine-tuned tower, to compare with the original. Repeatable."),
    click.option("--blend", type=float, multiple=True, help="The fine-tuned tower's weight. Repeatable. [default: 1]"),
    options.limit_option,
    options.force_option,
    options.evaluation_device_options,
    with_json_output,
    _log_start,
)
_host_options = options.combine_options(
    click.option("--model", required=True, help=options.MODEL_HELP),
    click.option(
        "--out", metavar="DIR", help="A directory for the answers and report.html. An interrupted run resumes from it."
    ),
    options.create_tiles_option("Whether to split images into tiles. [default: the tower's view, else the host's]"),
    click.option("--prompt-template", help="Text that contains {question}. [default: the benchmark's for this host]"),
    click.option(
        "--decoding",
        type=click.Choice(["greedy", "host"]),
        default="greedy",
        show_default=True,
        help="Greedy decoding, or the host's own generation settings.",
    ),
    click.option(
        "--max-new-tokens", type=int, help="The maximum length of an answer. [default: 32 for pope and vqa, else 128]"
    ),
    options.codebase_option,
    options.model_base_option,
    options.bits_option,
    _common_options,
)
_tower_options = options.combine_options(
    options.base_option,
    click.option("--out", metavar="DIR", help="A new directory for result.json and report.html."),
    options.lender_option,
    _common_options,
)
_classification_options = options.combine_options(
    click.option("--data", required=True, metavar="DIR", help="The images to score, with one subdirectory per class."),
    click.option("--labels", metavar="FILE", help="For ImageNet's flat directory: LOC_val_solution.csv."),
)
_templates_option = click.option(
    "--templates", metavar="FILE", help="Prompts with {c} for the class name, one per line or as a JSON array."
)
_mmvp_images_option = click.option(
    "--images", metavar="DIR", help="The image directory. [default: beside the questions]"
)


@click.group("eval")
def command() -> None:
    """Compare a tower with the original: better, worse, or no measurable change."""


@command.command("pope")
@click.option("--questions", metavar="FILE", help="Questions of POPE or RePOPE, as JSON or JSON Lines.")
@click.option("--images", metavar="DIR", help="The image directory. Required with --questions.")
@options.pope_labels_option
@click.option("--data", metavar="PATH", help="Your own labels, such as a COCO file, to build the questions from.")
@click.option("--photos", "max_image_count", type=int, help="The maximum number of images of --data. [default: 500]")
@_host_options
def run_pope(
    *,
    questions: str | None,
    images: str | None,
    labels: str | None,
    data: str | None,
    max_image_count: int | None,
    **host_options: Unpack[_HostOptions],
) -> CommandOutput:
    """Prompt the host with yes/no questions on the presence of objects."""
    from ..evaluate import evaluate_pope

    evaluation = evaluate_pope(
        questions=questions, images=images, labels=labels, data=data, photos=max_image_count, **host_options
    )
    return build_evaluation_output(evaluation)


@command.command("vqa")
@vqa_options
@_mmvp_images_option
@_host_options
def run_vqa(
    *, questions: str, labels: str | None, images: str | None, **host_options: Unpack[_HostOptions]
) -> CommandOutput:
    """Prompt the host with short-answer or multiple-choice questions, such as VQA v2 or MME."""
    from ..evaluate import evaluate_vqa

    return build_evaluation_output(evaluate_vqa(questions=questions, images=images, labels=labels, **host_options))


@command.command("amber")
@amber_options
@click.option("--images", required=True, metavar="DIR", help="The images that the queries name.")
@_host_options
def run_amber(
    *, questions: str, labels: str | None, part: str | None, images: str, **host_options: Unpack[_HostOptions]
) -> CommandOutput:
    """Prompt the host for AMBER's captions, and with its yes/no questions."""
    from ..evaluate import evaluate_amber

    evaluation = evaluate_amber(questions=questions, images=images, labels=labels, part=part, **host_options)
    return build_evaluation_output(evaluation)


@command.command("mmvp")
@options.mmvp_questions_option
@_mmvp_images_option
@options.judge_options
@_host_options
def run_mmvp(
    *,
    questions: str,
    images: str | None,
    judge: str | None,
    judge_model: str | None,
    **host_options: Unpack[_HostOptions],
) -> CommandOutput:
    """Prompt the host to distinguish pairs of similar images."""
    from ..evaluate import evaluate_mmvp

    evaluation = evaluate_mmvp(questions=questions, images=images, judge=judge, judge_model=judge_model, **host_options)
    return build_evaluation_output(evaluation)


@command.command("merlim")
@options.merlim_questions_option
@options.coco_instances_option
@click.option("--images", required=True, metavar="DIR", help="MERLIM's coco_aug, with original and edited images.")
@options.synonyms_option
@click.option(
    "--photos",
    "max_image_count",
    type=int,
    help="The maximum number of original images, each with its edits. [default: all]",
)
@_host_options
def run_merlim(
    *,
    questions: str,
    data: str,
    images: str,
    synonyms: str,
    max_image_count: int | None,
    **host_options: Unpack[_HostOptions],
) -> CommandOutput:
    """Prompt the host to list objects, before and after one is removed by inpainting."""
    from ..evaluate import evaluate_merlim

    evaluation = evaluate_merlim(
        questions=questions, data=data, images=images, synonyms=synonyms, photos=max_image_count, **host_options
    )
    return build_evaluation_output(evaluation)


@command.command("chair")
@options.coco_instances_option
@options.images_option
@options.synonyms_option
@options.captions_option
@click.option(
    "--photos", "max_image_count", default=500, show_default=True, help="The maximum number of images to caption."
)
@click.option("--prompt", default="Describe this image in detail.", show_default=True, help="The caption prompt.")
@_host_options
def run_chair(
    *,
    data: str,
    images: str | None,
    synonyms: str,
    captions: str | None,
    max_image_count: int,
    prompt: str,
    **host_options: Unpack[_HostOptions],
) -> CommandOutput:
    """Count the absent objects in the host's captions."""
    from ..evaluate import evaluate_chair

    evaluation = evaluate_chair(
        data=data,
        images=images,
        synonyms=synonyms,
        captions=captions,
        photos=max_image_count,
        prompt=prompt,
        **host_options,
    )
    return build_evaluation_output(evaluation)


@command.command("masks")
@options.dataset_option
@options.images_option
@options.mask_orientation_option
@_tower_options
def run_masks(
    *, data: str, images: str | None, mask_orientation: str | None, **tower_options: Unpack[_TowerOptions]
) -> CommandOutput:
    """Classify each object from the tower's patches under its mask."""
    from ..evaluate import evaluate_masks

    evaluation = evaluate_masks(data=data, images=images, mask_orientation=mask_orientation, **tower_options)
    return build_evaluation_output(evaluation)


@command.command("false-positives")
@options.coco_instances_option
@options.images_option
@_templates_option
@_tower_options
def run_false_positives(
    *, data: str, images: str | None, templates: str | None, **tower_options: Unpack[_TowerOptions]
) -> CommandOutput:
    """Count the absent classes that the tower ranks in its top 1, 3 and 5."""
    from ..evaluate import evaluate_false_positives

    evaluation = evaluate_false_positives(data=data, images=images, templates=templates, **tower_options)
    return build_evaluation_output(evaluation)


@command.command("zero-shot")
@_classification_options
@click.option(
    "--class-names", metavar="FILE", help="The class names. [default: CLIP's for ImageNet, else the subdirectory names]"
)
@_templates_option
@click.option("--per-class", type=int, help="The maximum number of images to score per class.")
@_tower_options
def run_zero_shot(
    *,
    data: str,
    labels: str | None,
    class_names: str | None,
    templates: str | None,
    per_class: int | None,
    **tower_options: Unpack[_TowerOptions],
) -> CommandOutput:
    """Classify images by text prompts, as on ImageNet."""
    from ..evaluate import evaluate_zero_shot

    evaluation = evaluate_zero_shot(
        data=data, labels=labels, class_names=class_names, templates=templates, per_class=per_class, **tower_options
    )
    return build_evaluation_output(evaluation)


@command.command("linear-probe")
@click.option("--train", required=True, metavar="DIR", help="The training images, with one subdirectory per class.")
@_classification_options
@click.option("--per-class", type=int, help="The maximum number of training images per class.")
@_tower_options
def run_linear_probe(
    *, train: str, data: str, labels: str | None, per_class: int | None, **tower_options: Unpack[_TowerOptions]
) -> CommandOutput:
    """Classify images by a linear layer on the frozen tower."""
    from ..evaluate import evaluate_linear_probe

    evaluation = evaluate_linear_probe(train=train, data=data, labels=labels, per_class=per_class, **tower_options)
    return build_evaluation_output(evaluation)


@command.command("mmvp-vlm")
@options.mmvp_questions_option
@_mmvp_images_option
@_tower_options
def run_mmvp_vlm(*, questions: str, images: str | None, **tower_options: Unpack[_TowerOptions]) -> CommandOutput:
    """Match statements to pairs of similar images, by visual pattern."""
    from ..evaluate import evaluate_mmvp_vlm

    return build_evaluation_output(evaluate_mmvp_vlm(questions=questions, images=images, **tower_options))
