"""`eagle-swap retrain-llava`."""

from __future__ import annotations

import os

import click

from ..errors import DataError
from ..utils import is_main_rank, logger
from . import options
from .output import CommandOutput, with_json_output


@click.command("retrain-llava")
@click.option("--vit", "tower", required=True, help=options.TOWER_HELP)
@click.option("--data", required=True, metavar="FILE", help="Conversations, such as llava_v1_5_mix665k.json.")
@click.option("--images", required=True, metavar="DIR", help="The directory that the image paths are relative to.")
@click.option("--out", required=True, metavar="DIR", help="A new directory for the model.")
@click.option("--language-model", help="A Llama model. [default: lmsys/vicuna-7b-v1.5]")
@click.option("--projector", help="A first-stage projector, or `new`. [default: LLaVA-1.5's for Vicuna-7B]")
@click.option("--model", help="Start from this trained LLaVA instead, and by default train only its projector.")
@click.option("--tune", type=click.Choice(["all", "lora", "projector"]), help="The trainable weights. [default: all]")
@click.option("--batch", type=int, help="Batch size: records per step, over all GPUs. [default: 128]")
@click.option("--per-pass", type=int, help="Micro-batch size: records per forward pass on one GPU. [default: 16]")
@click.option("--epochs", type=int, help="The number of epochs. [default: 1]")
@click.option(
    "--rate", type=float, help="Learning rate. [default: 2e-5; 2e-4 for LoRA or the projector, 1e-3 for a new one]"
)
@click.option("--max-length", type=int, help="Maximum tokens per record, including image tokens. [default: 2048]")
@click.option("--save-steps", type=int, help="Steps between checkpoints. [default: 500]")
@click.option("--seed", type=int, help="The random seed. [default: 42]")
@click.option("--checkpointing/--no-checkpointing", default=None, help="Gradient checkpointing. [default: on a GPU]")
@click.option(
    "--skip-missing", is_flag=True, help="Drop and count records with a missing or corrupt image, or a video."
)
@click.option("--dry-run", is_flag=True, help="Run every check, and train nothing.")
@options.codebase_option
@click.option("--print-command", is_flag=True, help="Prepare --out for LLaVA's train.py, and print its command.")
@click.option("--gpus", type=int, help="The number of GPUs for LLaVA's train.py. [default: all]")
@options.force_option
@options.device_and_precision_options
@with_json_output
def command(
    *,
    tower: str,
    data: str,
    images: str,
    out: str,
    language_model: str | None,
    projector: str | None,
    model: str | None,
    tune: str | None,
    batch: int | None,
    per_pass: int | None,
    epochs: int | None,
    rate: float | None,
    max_length: int | None,
    save_steps: int | None,
    seed: int | None,
    checkpointing: bool | None,
    skip_missing: bool,
    dry_run: bool,
    codebase: str | None,
    print_command: bool,
    gpus: int | None,
    force: bool,
    device: str | None,
    precision: str | None,
) -> CommandOutput:
    """Run LLaVA-1.5's second stage on a fine-tuned tower. The same command resumes an interrupted run."""
    if not os.path.exists(data):
        raise DataError(f"{data}: there is no such file. Pass the conversations as --data.")
    if is_main_rank():
        logger.info(f"Reading {data}")  # before torch is imported, which takes seconds
    from ..retrain import retrain_llava

    result = retrain_llava(
        tower=tower,
        data=data,
        images=images,
        out=out,
        language_model=language_model,
        projector=projector,
        model=model,
        tune=tune,
        batch=batch,
        per_pass=per_pass,
        epochs=epochs,
        rate=rate,
        max_length=max_length,
        save_steps=save_steps,
        seed=seed,
        checkpointing=checkpointing,
        skip_missing=skip_missing,
        dry_run=dry_run,
        codebase=codebase,
        print_command=print_command,
        gpus=gpus,
        force=force,
        device=device,
        precision=precision,
    )
    if result.trained:
        text = (
            f"{result.counts_text} Wrote {result.out}, with loss {result.losses[0]:.2f} to {result.losses[-1]:.2f}. "
            f"Load it with:\n\n{result.usage}"
        )
    else:
        text = result.command or f"{result.counts_text} All checks pass. Nothing was trained."
    return CommandOutput(result.to_dict(), text)
