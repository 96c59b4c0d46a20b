"""Checks the pickles of a Trainer checkpoint before a run resumes from it, and loads them."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import torch

from ..checkpoint import has_default_weight_file, list_weight_files, remove_index_files, scan_weight_files
from ..errors import ConfigError
from ..utils import get_installed_version, is_torch_older_than, open_repository

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
_ARGUMENTS_FILE_NAME = "training_args.bin"  # the Trainer pickles its arguments, but never loads them
# Globals on the allow-list whose objects resuming does not need: DeepSpeed's, and those of numpy's random state.
_IGNORED_GLOBALS = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
)


class PickleStub:
    """Replaces a pickled object, without running its code. It discards the arguments, and keeps named attributes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def scan_trainer_checkpoint(directory: Path) -> None:
    """Check the weights and the optimizer, scheduler and random states in `directory` against the allow-list."""
    repository = open_repository(directory)
    file_names = {name for name in repository.file_sizes if name.endswith(_PICKLE_SUFFIXES)} - {_ARGUMENTS_FILE_NAME}
    if has_default_weight_file(repository):  # an index may give its shards any name
        file_names.update(remove_index_files(list_weight_files(repository)))
    scan_weight_files(repository, sorted(file_names))


def load_state(source: Path | IO[bytes]) -> Any:
    """Load the output of `torch.save` with `weights_only=True`. The tensors of a path are memory-mapped, not read.

    Raises:
        ConfigError: If torch is older than 2.6, where `weights_only` can run code (CVE-2025-32434).
    """
    if is_torch_older_than("2.6"):
        raise ConfigError(
            "Resuming a checkpoint of eagle-swap 0.1.0 needs torch 2.6 or later, but "
            f"{get_installed_version('torch')} is installed. Upgrade torch."
        )
    stubs: list[Any] = [(type("Stub", (PickleStub,), {}), name) for name in _IGNORED_GLOBALS]
    with torch.serialization.safe_globals(stubs):
        return torch.load(source, "cpu", weights_only=True, mmap=isinstance(source, Path))
