"""The click options that several commands share."""

from __future__ import annotations

from typing import Any, Callable

import click

Decorator = Callable[[Any], Any]

TOWER_HELP = (
    "The fine-tuned tower: a file, directory or Hub id, in any library's layout. FILE#KEY selects one of several."
)
MODEL_HELP = "A short name from `eagle-swap models`, a Hub id, a directory, or a YAML file of LAVIS or MiniGPT-4."


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds all the options, which `--help` lists in the given order."""

    def add_options(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


def create_tiles_option(help_text: str) -> Decorator:
    """Return `--tiles/--no-tiles`, whose value is None if neither is given."""
    return click.option("--tiles/--no-tiles", default=None, help=help_text)


# Models and towers
base_option = click.option("--base", required=True, help="A host, or a CLIP or SigLIP of transformers or open_clip.")
lender_option = click.option(
    "--lender", help="The CLIP to load a host's head and text encoder from. [default: the host's parent model]"
)
force_option = click.option(
    "--force", is_flag=True, help="Skip the lineage checks, and accept a tower that `train` rejected."
)
codebase_option = click.option(
    "--codebase",
    type=click.Choice(["original", "transformers"]),
    help="The library that loads the model. [default: the host's original package, if installed]",
)
model_base_option = click.option(
    "--model-base", help="The base model of a peft adapter, or of a LLaVA LoRA or projector directory."
)

# Devices
device_option = click.option("--device", help="A torch device, such as cpu or cuda:1. [default: a GPU if there is one]")
_precision_option = click.option(
    "--precision",
    type=click.Choice(["bf16", "fp32", "fp16"]),
    help="The compute dtype. [default: to train, bf16 if supported; to evaluate, the model's dtype or fp32]",
)
device_and_precision_options = combine_options(device_option, _precision_option)
evaluation_device_options = combine_options(
    click.option(
        "--device", help="A torch device, or auto to split a host over all GPUs. [default: a GPU if there is one]"
    ),
    _precision_option,
)
bits_option = click.option("--bits", type=int, metavar="4|8", help="Quantize the host's language model.")

# Datasets
dataset_option = click.option(
    "--data", required=True, metavar="PATH", help="A COCO or LVIS file, or an Open Images or VOC directory."
)
coco_instances_option = click.option("--data", required=True, metavar="FILE", help="A COCO instances file.")
images_option = click.option("--images", metavar="DIR", help="The image directory, if it is not in a default location.")
use_option = click.option(
    "--use",
    type=click.Choice(["masks", "boxes", "labels"]),
    default="masks",
    show_default=True,
    help="The annotations to use. Choose boxes or labels for a dataset without masks.",
)
mask_orientation_option = click.option(
    "--mask-orientation",
    type=click.Choice(["stored", "upright"]),
    help="Whether masks were drawn before or after EXIF rotation, if their size does not determine it.",
)

# Benchmarks
limit_option = click.option(
    "--limit", type=int, metavar="N", help="Run at most N items, as a quick check. The result is marked as limited."
)
pope_questions_option = click.option(
    "--questions", required=True, metavar="FILE", help="Questions, as JSON or JSON Lines."
)
pope_labels_option = click.option(
    "--labels", metavar="PATH", help="RePOPE's labels, or those of LLaVA's question file. [default: coco beside it]"
)
mmvp_questions_option = click.option(
    "--questions", required=True, metavar="FILE", help="The benchmark's Questions.csv."
)
merlim_questions_option = click.option("--questions", required=True, metavar="FILE", help="MERLIM's in_data_v3.pkl.")
synonyms_option = click.option(
    "--synonyms", required=True, metavar="FILE", help="CHAIR's synonyms.txt; see `data where`."
)
captions_option = click.option(
    "--captions", metavar="FILE", help="COCO's captions, whose objects then count as present."
)
judge_options = combine_options(
    click.option("--judge", metavar="URL", help="Grade with a model at this OpenAI-compatible endpoint, not by rule."),
    click.option(
        "--judge-model", help="The model at --judge. The API key is read from OPENAI_API_KEY. [default: gpt-4o]"
    ),
)
