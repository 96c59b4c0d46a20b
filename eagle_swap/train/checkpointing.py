"""`TrainerState` and the checkpoint file that holds it, with the optimizer state (docs/formats.md)."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..checkpoint import CheckpointReader, pack_json, save_tensors, unpack_json
from ..errors import DataError, EagleError
from ..files import atomic_file
from ..utils import check_format_version, check_resume_config, open_repository, summarize_exception
from .config import Recipe
from .planner import TrainingPlan
from .train_step import TEXT_PREFIX

FORMAT_VERSION = 3
_METADATA_KEY = "eagle_swap_checkpoint"
_STATE_TENSOR_NAME = "state"
_OPTIMIZER_PREFIX = "optimiser."
_BEST_WEIGHTS_PREFIX = "best."
# The other keys of a run's identity are those of its recipe.
_NON_RECIPE_KEYS = (
    *("base", "data", "validation data", "data content", "validation content"),
    *("steps", "use", "bits", "tiles"),
)


class ValidationRecord(NamedTuple):
    """The result of one validation.

    Attributes:
        step: The number of completed steps. 0 is the original tower.
        scores: The metrics, in percent.
        token_cosine: The mean cosine similarity between the tower's tokens and the reference features.
        rows: The per-sample outcomes, from which `Validator.compare_rows` computes a paired comparison.
    """

    step: int
    scores: dict[str, Any]
    token_cosine: float
    rows: list[Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of the checkpoint."""
        return {"step": self.step, "scores": self.scores, "token_cosine": self.token_cosine, "rows": self.rows}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ValidationRecord:
        """Invert `to_dict`."""
        return cls(values["step"], values["scores"], values["token_cosine"], values["rows"])


@dataclass
class TrainerState:
    """The state of a run between two steps, without its tensors.

    Attributes:
        run_identity: The options and input hashes that a resumed run must match.
        plan: The batch size, trainable blocks and step counts.
        global_step: The number of completed steps.
        training_seconds: The total duration of those steps.
        metrics_history: The records of the metrics file.
        validations: Every validation so far. The first is that of the original tower.
        best_validation_index: The index in `validations` of the selected checkpoint, or None for the last step.
        image_errors: One message for each image that could not be read.
        skipped_step_count: The number of steps whose update was skipped.
        undecodable_indices: Training images that could not be decoded at the start, and may be repaired before a
            resume.
        format_version: The format in which the run started, and which it keeps. Format 1 has a different split,
            class list, resize and validation precision. Formats 1 and 2 have a different validation prompt.
    """

    run_identity: dict[str, Any]
    plan: TrainingPlan
    global_step: int = 0
    training_seconds: float = 0.0
    metrics_history: list[dict[str, Any]] = field(default_factory=list)
    validations: list[ValidationRecord] = field(default_factory=list)
    best_validation_index: int | None = None
    image_errors: list[str] = field(default_factory=list)
    skipped_step_count: int = 0
    undecodable_indices: list[int] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    def build_recipe(self) -> Recipe:
        """Return the recipe with which the run started."""
        return Recipe.from_dict({key: value for key, value in self.run_identity.items() if key not in _NON_RECIPE_KEYS})

    @property
    def is_at_last_step(self) -> bool:
        return self.global_step == self.plan.steps

    @property
    def is_complete(self) -> bool:
        """Whether the last step is done and validated, so that only the export remains."""
        return self.is_at_last_step and self.validations[-1].step == self.global_step

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of the checkpoint. `format_version` is stored in its metadata instead."""
        return {
            "identity": self.run_identity,
            "schedule": self.plan.to_dict(),
            "done": self.global_step,
            "seconds": self.training_seconds,
            "metrics": self.metrics_history,
            "checks": [validation.to_dict() for validation in self.validations],
            "best": self.best_validation_index,
            "problems": self.image_errors,
            "skipped": self.skipped_step_count,
            "undecodable_indices": self.undecodable_indices,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], format_version: int) -> TrainerState:
        """Invert `to_dict`, for a checkpoint of `format_version`."""
        return cls(
            run_identity=values["identity"],
            plan=TrainingPlan.from_dict(values["schedule"]),
            global_step=values["done"],
            training_seconds=values["seconds"],
            metrics_history=values["metrics"],
            validations=[ValidationRecord.from_dict(validation) for validation in values["checks"]],
            best_validation_index=values["best"],
            image_errors=values["problems"],
            skipped_step_count=values["skipped"],
            undecodable_indices=values.get("undecodable_indices", []),
            format_version=format_version,
        )


class TrainingCheckpoint(NamedTuple):
    """An opened checkpoint file, whose tensors are read on demand."""

    state: TrainerState
    reader: CheckpointReader

    def read_optimizer_tensors(self) -> dict[str, Tensor]:
        """Return the argument of `TrainStep.load_checkpoint_tensors`."""
        return self.reader.read_with_prefix(_OPTIMIZER_PREFIX)

    def read_last_weights(self) -> dict[str, Tensor]:
        """Return the trainable weights at `state.global_step`."""
        return self.reader.read_with_prefix(f"{_OPTIMIZER_PREFIX}weight.")

    def read_best_weights(self) -> dict[str, Tensor]:
        """Return the trainable weights at the best validation. Empty if no step has been selected."""
        return self.reader.read_with_prefix(_BEST_WEIGHTS_PREFIX)


def save_checkpoint(
    path: Path, state: TrainerState, optimizer_tensors: Mapping[str, Tensor], best_weights: Mapping[str, Tensor]
) -> None:
    """Atomically replace the checkpoint at `path`."""
    tensors = {_OPTIMIZER_PREFIX + name: tensor.contiguous() for name, tensor in optimizer_tensors.items()}
    tensors.update({_BEST_WEIGHTS_PREFIX + name: tensor.contiguous() for name, tensor in best_weights.items()})
    tensors[_STATE_TENSOR_NAME] = pack_json(state.to_dict())
    with atomic_file(path, replace=True) as temp_path:
        save_tensors(temp_path, tensors, {_METADATA_KEY: json.dumps({"format": state.format_version})}, pickled=False)


def open_checkpoint(path: Path) -> TrainingCheckpoint:
    """Read the state of the checkpoint at `path`.

    Raises:
        DataError: If the file is not a training checkpoint, or has a newer format.
    """
    reader = CheckpointReader(open_repository(path))
    try:
        format_version = json.loads(reader.strings[_METADATA_KEY])["format"]
        check_format_version(path, format_version, FORMAT_VERSION)
        state = TrainerState.from_dict(unpack_json(reader.read(_STATE_TENSOR_NAME)), format_version)
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not a training checkpoint of eagle-swap ({summarize_exception(error)}).") from error
    return TrainingCheckpoint(state, reader)


def check_run_identity(
    path: Path, saved_identity: Mapping[str, Any], current_identity: Mapping[str, Any], recipe: Recipe
) -> None:
    """Raise `ConfigError` unless the run with `current_identity` and `recipe` may resume the checkpoint at `path`.

    A recipe key that the checkpoint lacks, being newer than it or a disabled loss, counts as its default. A checkpoint
    without `tiles` is untiled.
    """
    defaults = {**dict.fromkeys(recipe.loss_weights, 0.0), **Recipe.get_defaults(recipe.loss_weights), "tiles": False}
    check_resume_config(path, {**defaults, **saved_identity}, current_identity)


def is_export_of(tower_path: Path, checkpoint_path: Path) -> bool:
    """Return whether `tower_path` holds the weights that the complete run in `checkpoint_path` selected."""
    checkpoint = open_checkpoint(checkpoint_path)
    if not checkpoint.state.is_complete:
        return False
    return contains_weights(tower_path, checkpoint.read_best_weights() or checkpoint.read_last_weights())


def contains_weights(tower_path: Path, trainable_weights: Mapping[str, Tensor]) -> bool:
    """Return whether `tower_path` is a tower file with exactly `trainable_weights`, named as in `TrainStep`."""
    if not tower_path.is_file():
        return False
    try:
        reader = CheckpointReader(open_repository(tower_path))
    except EagleError:
        return False
    for name, expected in trainable_weights.items():
        stored_name = f"tuned_{name}" if name.startswith(TEXT_PREFIX) else f"vision.{name}"
        if stored_name not in reader.locations or not reader.read(stored_name).equal(expected):
            return False
    return True
