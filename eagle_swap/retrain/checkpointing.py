"""The checkpoints of the transformers backend, which depend neither on the number of processes nor on sharding.

`checkpoint-STEP/` has the losses so far, and one safetensors file per trainable parameter with its optimizer state.
Release 0.1.0 wrote checkpoints of `transformers.Trainer`, which are still read.
"""

from __future__ import annotations

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..checkpoint import CheckpointReader, save_tensors
from ..errors import DataError, EagleError
from ..files import atomic_file, write_text
from ..runtime import DistributedContext, is_out_of_memory_error
from ..utils import check_format_version, open_repository, read_json_object, summarize_exception
from .checkpoint_scan import load_state, scan_trainer_checkpoint
from .fsdp_checkpoint import index_full_state_dict, index_sharded_state_dict
from .stored_parameters import MOMENT_KEYS, STEP_KEY, WEIGHT_KEY, StoredParameters, index_loaded_parameters
from .zero_checkpoint import index_zero_checkpoint

# The empty file that marks a checkpoint as complete. Its name is part of the stored format.
_COMPLETION_MARKER = "whole"
_STATE_FILE_NAME = "state.json"
_FORMAT_VERSION = 1
_KEPT_CHECKPOINT_COUNT = 2
_REMEDY = "Restore that directory, or move it away to resume from the previous checkpoint."


class RetrainCheckpoint(ABC):
    """A complete checkpoint, whose tensors are read on demand.

    Attributes:
        losses: The loss of every step so far.
    """

    losses: list[float]

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read_parameter(self, name: str, shape: torch.Size) -> dict[str, Tensor]:
        """Return the parameter `name` under `WEIGHT_KEY`, and its entries of the optimizer's state.

        Raises:
            DataError: If the parameter is missing, or does not have `shape`.
        """
        tensors = self._read_tensors(name)
        if WEIGHT_KEY not in tensors or any(tensors[key].shape != shape for key in tensors.keys() - {STEP_KEY}):
            raise DataError(f"{self.directory} has no tensor {name} of shape {tuple(shape)}. {_REMEDY}")
        return tensors

    def restore_random_state(self, device: torch.device, distributed_context: DistributedContext) -> bool:
        """Restore torch's random state and return True, if the checkpoint has one for this number of processes."""
        return False

    @abstractmethod
    def _read_tensors(self, name: str) -> dict[str, Tensor]:
        """Return the result of `read_parameter`, or no tensors if the parameter is missing."""


class _ParameterFileCheckpoint(RetrainCheckpoint):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        state = read_json_object(directory / _STATE_FILE_NAME)
        check_format_version(directory, state.get("format"), _FORMAT_VERSION)
        self.losses = state["losses"]

    def _read_tensors(self, name: str) -> dict[str, Tensor]:
        path = self.directory / f"{name}.safetensors"
        return CheckpointReader(open_repository(path)).read_with_prefix("") if path.is_file() else {}


class _TrainerCheckpoint(RetrainCheckpoint):
    """A checkpoint of `transformers.Trainer`, in one process or under DDP, DeepSpeed or FSDP."""

    def __init__(self, directory: Path, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__(directory)
        self._parameters: StoredParameters = {}
        with self._wrap_read_errors():
            if (directory / "pytorch_model_fsdp_rank0.bin").exists():
                raise ValueError("it is FSDP's LOCAL_STATE_DICT, and only eagle-swap 0.1.0 resumes that")
            scan_trainer_checkpoint(directory)
            log_history = read_json_object(directory / "trainer_state.json")["log_history"]
            self.losses = [entry["loss"] for entry in log_history if "loss" in entry]
            for name, readers in self._index_parameters(parameters).items():
                self._parameters.setdefault(_remove_peft_segments(name), {}).update(readers)

    def restore_random_state(self, device: torch.device, distributed_context: DistributedContext) -> bool:
        world_size = distributed_context.world_size
        file_names = [f"rng_state_{rank}.pth" for rank in range(world_size)] if world_size > 1 else ["rng_state.pth"]
        if {path.name for path in self.directory.glob("rng_state*.pth")} != set(file_names):
            return False
        with self._wrap_read_errors():
            states = load_state(self.directory / file_names[distributed_context.rank])
        torch.set_rng_state(states["cpu"].clone())
        if device.type == "cuda" and "cuda" in states:
            # Under a launcher, the Trainer saved a list with the state of every visible GPU.
            gpu_states = states["cuda"] if isinstance(states["cuda"], list) else [states["cuda"]]
            torch.cuda.set_rng_state(gpu_states[device.index % len(gpu_states)].clone(), device)
        return True

    def _read_tensors(self, name: str) -> dict[str, Tensor]:
        readers = self._parameters.get(_remove_peft_segments(name))
        if readers is None:
            return {}
        with self._wrap_read_errors():
            tensors = {key: readers[key]() for key in (WEIGHT_KEY, STEP_KEY, *MOMENT_KEYS)}
        return {**tensors, STEP_KEY: tensors[STEP_KEY].float()}  # DeepSpeed's own Adam counts in integers

    def _index_parameters(self, parameters: Mapping[str, nn.Parameter]) -> StoredParameters:
        directory = self.directory
        is_lora = any(".lora_" in name for name in parameters)
        # An optimizer stores its state by the index of each parameter in its two concatenated groups.
        names = sorted(parameters, key=lambda name: "projector" in name if is_lora else parameters[name].ndim == 1)
        if zero_directory := next(directory.glob("global_step*"), None):
            return index_zero_checkpoint(zero_directory, names)
        if (directory / "optimizer.bin").is_file():
            return index_full_state_dict(directory)
        if (directory / "optimizer_0").is_dir():
            return index_sharded_state_dict(directory)
        states = load_state(directory / "optimizer.pt")["state"]
        stored_parameters = index_loaded_parameters({name: states[index] for index, name in enumerate(names)})
        reader = CheckpointReader(open_repository(directory / "adapter_model.safetensors" if is_lora else directory))
        for name, readers in stored_parameters.items():
            readers[WEIGHT_KEY] = partial(reader.read, _remove_peft_segments(name))
        return stored_parameters

    @contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except EagleError:
            raise
        except Exception as error:  # a corrupt or unexpected pickle can raise any exception
            if is_out_of_memory_error(error):
                raise
            reason = f"it has no entry {error}" if isinstance(error, KeyError) else summarize_exception(error)
            raise DataError(f"Cannot resume from {self.directory}: {reason}. {_REMEDY}") from error


def _remove_peft_segments(name: str) -> str:
    """Return the name under which peft saves the parameter `name`."""
    return name.replace(".modules_to_save", "").replace(".default", "")


def find_latest_checkpoint(checkpoint_directory: Path) -> Path | None:
    """Return the last complete checkpoint in `checkpoint_directory`, after removing incomplete and old ones."""
    paths = [path for path in checkpoint_directory.glob("checkpoint-*") if path.name.rpartition("-")[2].isdigit()]
    paths.sort(key=lambda path: int(path.name.rpartition("-")[2]))
    kept_paths = [path for path in paths if (path / _COMPLETION_MARKER).exists()][-_KEPT_CHECKPOINT_COUNT:]
    for path in set(paths).difference(kept_paths):
        (path / _COMPLETION_MARKER).unlink(missing_ok=True)
        shutil.rmtree(path)
    return kept_paths[-1] if kept_paths else None


def open_checkpoint(directory: Path, parameters: Mapping[str, nn.Parameter]) -> RetrainCheckpoint:
    """Open a checkpoint of the trainable `parameters`, which are in the order of the model."""
    if (directory / _STATE_FILE_NAME).is_file():
        return _ParameterFileCheckpoint(directory)
    return _TrainerCheckpoint(directory, parameters)


def save_checkpoint(
    checkpoint_directory: Path,
    losses: list[float],
    parameter_tensors: Iterable[tuple[str, Mapping[str, Tensor]]],
    distributed_context: DistributedContext,
) -> Path:
    """Write the checkpoint after `len(losses)` steps on the main process, and return its directory.

    Every process must call this, since producing `parameter_tensors` gathers their shards, one parameter at a time.

    Raises:
        OutputError: On every process, if a file cannot be written.
    """
    directory = checkpoint_directory / f"checkpoint-{len(losses)}"

    def write_tensors(name: str, tensors: Mapping[str, Tensor]) -> None:
        with atomic_file(directory / f"{name}.safetensors", replace=True) as temp_path:
            cpu_tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
            save_tensors(temp_path, cpu_tensors, {}, pickled=False)

    def mark_complete() -> None:
        state_text = json.dumps({"format": _FORMAT_VERSION, "losses": losses})
        write_text(directory / _STATE_FILE_NAME, state_text, replace=True)
        write_text(directory / _COMPLETION_MARKER, "", replace=True)
        find_latest_checkpoint(checkpoint_directory)

    for name, tensors in parameter_tensors:
        distributed_context.run_on_main_process(partial(write_tensors, name, tensors))
    distributed_context.run_on_main_process(mark_complete)
    return directory
