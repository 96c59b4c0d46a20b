"""Reads the variables of `torchrun` and `accelerate launch`, before a process group exists. Imports no torch."""

import os


def is_main_rank() -> bool:
    """Return whether this process has rank 0, or was started without a launcher."""
    return os.environ.get("RANK", "0") == "0"
