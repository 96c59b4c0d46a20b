"""`eagle-swap train`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Callable

import click

from ..utils import escape_control_characters, format_decimal, format_duration, is_main_rank, logger
from . import options
from .output import CommandOutput, format_acceptance, format_evaluation, with_json_output

if TYPE_CHECKING:
    from ..train import TrainResult


@click.command("train")
@click.option(
    "--base",
    required=True,
    multiple=True,
    help="A host, or a CLIP or SigLIP of transformers or open_clip. Repeat it for hosts that share a tower.",
)
@options.dataset_option
@click.option("--out", required=True, metavar="FILE", help="A new tower file: .pt, or else safetensors.")
@click.option("--val", metavar="PATH", help="The validation dataset. [default: an eighth of --data, held out]")
@options.images_option
@options.use_option
@options.mask_orientation_option
@click.option(
    "--exclude",
    multiple=True,
    metavar="PATH",
    help="Exclude the images of this question file or image directory, and their copies. Repeatable.",
)
@click.option("--recipe", help="A name, such as paper, or a YAML file. [default: grounded for a host, else masks]")
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _option, assignments: _parse_assignments(assignments),
    help="Replace a value of the recipe, such as rate=4e-4. The value is read as YAML. Repeatable.",
)
@click.option("--steps", type=int, help="Optimizer steps. [default: the recipe's epochs, limited by --minutes]")
@click.option(
    "--minutes", type=float, help="The time limit, with validation. [default: 27 on a CPU, no limit on a GPU]"
)
@click.option("--seed", type=int, help="Seed of the sample order and augmentation. [default: the recipe's]")
@options.create_tiles_option("Train and validate on tiled or untiled images. [default: as the host's processor does]")
@click.option("--gpu-memory", type=float, metavar="GB", help="The GPU memory limit. [default: all free memory]")
@click.option("--lean", is_flag=True, help="Low-memory mode: minimize memory use at the cost of speed.")
@click.option("--log-to", type=click.Choice(["tensorboard", "wandb"]), help="Also log the metrics to this tracker.")
@click.option("--bits", type=int, metavar="4|8", help="Quantize the frozen language model of the guiding host.")
@click.option(
    "--shard-host/--no-shard-host",
    default=None,
    help="Shard the frozen language model over the processes with FSDP2. [default: if it does not fit a GPU]",
)
@click.option("--dry-run", is_flag=True, help="Check the data and print the plan and expected time, then exit.")
@options.codebase_option
@options.lender_option
@options.device_and_precision_options
@with_json_output
def command(
    *,
    base: tuple[str, ...],
    data: str,
    out: str,
    val: str | None,
    images: str | None,
    use: str,
    mask_orientation: str | None,
    exclude: tuple[str, ...],
    recipe: str | None,
    overrides: dict[str, Any],
    steps: int | None,
    minutes: float | None,
    seed: int | None,
    tiles: bool | None,
    gpu_memory: float | None,
    lean: bool,
    log_to: str | None,
    bits: int | None,
    shard_host: bool | None,
    dry_run: bool,
    codebase: str | None,
    lender: str | None,
    device: str | None,
    precision: str | None,
) -> CommandOutput:
    """Fine-tune a vision tower on images with object masks. The same command resumes an interrupted run."""
    from ..train import check_training_inputs

    check_training_inputs([data, val, *exclude], out, steps=steps, minutes=minutes, precision=precision)
    if is_main_rank():
        logger.info(f"Reading {data}")
    from ..train import plan_training, train

    run: Callable[..., Any] = plan_training if dry_run else partial(train, log_to=log_to)
    result = run(
        base=base,
        data=data,
        out=out,
        val=val,
        images=images,
        use=use,
        mask_orientation=mask_orientation,
        exclude=exclude,
        recipe=recipe,
        overrides=overrides,
        steps=steps,
        minutes=minutes,
        seed=seed,
        tiles=tiles,
        gpu_memory=gpu_memory,
        lean=lean,
        bits=bits,
        shard_host=shard_host,
        codebase=codebase,
        lender=lender,
        device=device,
        precision=precision,
    )
    if dry_run:
        return CommandOutput(result.to_dict(), "Nothing was trained.")
    return CommandOutput(result.as_dict(), _format_train_result(result))


def _parse_assignments(assignments: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of `--set` by key. Raises `click.BadParameter` for a malformed or repeated one."""
    import yaml

    values: dict[str, Any] = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text:
            raise click.BadParameter(f"expected KEY=VALUE, such as rate=4e-4, but got {assignment!r}.")
        if key in values:
            raise click.BadParameter(f"`{key}` is set more than once. Set it once.")
        try:
            values[key] = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError) as error:  # ValueError: a date that does not exist
            raise click.BadParameter(f"the value of `{key}` is not valid YAML: {text!r}.") from error
    return values


def _format_train_result(result: TrainResult) -> str:
    lines = [
        f"Wrote {result.tower} (step {result.step:,} of {result.steps:,}) and {result.last}, in "
        f"{format_duration(result.seconds)} at {format_decimal(result.images_per_s)} images/s.",
        f"Token cosine to the original tower: {result.token_cosine:.3f}.",
    ]
    if result.unreadable:
        lines.append(f"{len(result.unreadable):,} unreadable images were left out:")
        lines += map(escape_control_characters, result.unreadable)
    if result.skipped_steps:
        lines.append(f"{result.skipped_steps:,} updates were skipped for a zero or non-finite gradient.")
    if result.acceptance:
        lines.append(format_acceptance(result.acceptance))
    else:
        lines.append(f"Validation of {result.validated}: {format_evaluation(result.validation)}")
    return "\n".join(lines)
