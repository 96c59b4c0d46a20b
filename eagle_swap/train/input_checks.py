"""The checks of `train` that need no model. They import no torch, so that the command reports their errors at once."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import ConfigError, DataError
from ..utils import PathLike, is_main_rank
from .output_paths import OutputPaths


def check_training_inputs(
    input_paths: Iterable[object], out: PathLike, *, steps: int | None, minutes: float | None, precision: str | None
) -> None:
    """Check the options of `train` with these names. Entries of `input_paths` that are not paths are ignored.

    Raises:
        ConfigError: If an option is invalid, or an output of a new run exists.
        DataError: If one of `input_paths` does not exist.
    """
    if steps is not None and steps < 1:
        raise ConfigError(f"--steps must be above 0, not {steps}.")
    if minutes is not None and not minutes > 0:
        raise ConfigError(f"--minutes must be above 0, not {minutes}.")
    if precision == "fp16":
        raise ConfigError("--precision must be bf16 or fp32 for training. In fp16, small gradients would underflow.")
    output_paths = OutputPaths(Path(out))
    # Other processes may not be able to write there. A resumed run is checked under the lock.
    if is_main_rank() and not output_paths.checkpoint.exists():
        output_paths.check_available()
    for path in input_paths:
        if isinstance(path, (str, os.PathLike)) and not os.path.exists(path):
            raise DataError(f"{path}: there is no such file or directory.")
