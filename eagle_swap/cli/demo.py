"""`eagle-swap demo`."""

from __future__ import annotations

import click

from ..utils import logger
from . import options
from .output import CommandOutput, format_acceptance, format_evaluation, with_json_output

_NEXT_STEPS = """For real images (COCO instances to train on, POPE to score). Like the demo, these disable tiling;
without --no-tiles they use the model's tiles, which takes about 13 times as long per image:

  eagle-swap train --base smolvlm-256m --data instances_train2017.json --exclude pope.jsonl --no-tiles --out eagle.pt
  eagle-swap --model smolvlm-256m --vit eagle.pt --no-tiles
  eagle-swap eval pope --model smolvlm-256m --vit eagle.pt --no-tiles --questions pope.jsonl --images val2014"""


@click.command("demo")
@click.option("--out", metavar="DIR", help="A new directory. [default: ./eagle-demo, numbered if that exists]")
@options.device_and_precision_options
@with_json_output
def command(*, out: str | None, device: str | None, precision: str | None) -> CommandOutput:
    """Fine-tune SmolVLM on synthetic scenes, swap, and evaluate on held-out scenes. Needs no data."""
    logger.info("Starting the demo")
    from ..demo import run_demo

    result = run_demo(out, device=device, precision=precision)
    acceptance = result.training.acceptance
    assert acceptance is not None
    json_object = {
        "scenes": "drawn",
        **result.evaluation.as_dict(),
        "acceptance": acceptance.to_dict(),
        "picture": result.figure,
        "tower": result.tower,
        "model": result.model,
        "report": result.report,
        "next": _NEXT_STEPS,
    }
    text = (
        "These scenes are drawn by eagle-swap, not photographed: the result says nothing about real images.\n"
        f"{format_acceptance(acceptance)}\n\n"
        f"Test scenes, unseen by training and by that check: {format_evaluation(result.evaluation)}\n\n"
        f"What changed: {result.figure}\nThe report: {result.report}\n"
        f"The tower: {result.tower}\nThe swapped model, with tiling disabled: {result.model}\n\n{_NEXT_STEPS}"
    )
    return CommandOutput(json_object, text)
