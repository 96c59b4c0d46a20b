"""`eagle-swap relink`."""

from __future__ import annotations

import click

from ..utils import check_location, logger
from .output import CommandOutput, with_json_output


@click.command("relink")
@click.argument("directory")
@with_json_output
def command(*, directory: str) -> CommandOutput:
    """Repair a moved directory of the original LLaVA, so that LLaVA's loader finds the tower inside it."""
    check_location(directory)
    logger.info(f"Opening {directory}")
    from ..tower import relink_llava

    result = relink_llava(directory)
    status = f"Updated {', '.join(result['changed'])}" if result["changed"] else "Nothing to repair"
    return CommandOutput(result, f"{status}: mm_vision_tower is {result['mm_vision_tower']}.")
