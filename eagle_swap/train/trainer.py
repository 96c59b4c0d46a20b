"""The training loop: steps, periodic validation and checkpoints, progress, and signal handling."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

from torch import Tensor

from ..data import DatasetSplit, ImageBatch, SampleSpec, format_image_errors
from ..errors import EagleError, TrainingInterruptedError
from ..tower import Provenance
from ..utils import create_progress_bar, escape_control_characters, format_decimal, logger
from .acceptance import compute_selection_score
from .checkpointing import TrainerState, TrainingCheckpoint, ValidationRecord, save_checkpoint
from .micro_batch import MicroBatchMemoryError
from .optim.lr_schedule import compute_learning_rate
from .output_paths import OutputPaths
from .sampler import DeterministicSampler
from .tracking import DISPLAYED_VALIDATION_METRICS, MetricsRecord, Tracker, save_metrics
from .train_step import StepOutput, TrainStep
from .validation import Validator

CHECKPOINT_INTERVAL_SECONDS = 600
# A run is interrupted after more unreadable images than this, or than a thousandth of all images if that is more.
MAX_IMAGE_ERRORS = 5
MAX_CONSECUTIVE_SKIPPED_STEPS = 10


class Trainer:
    """Runs the steps that remain in `state.plan`.

    Args:
        train_step: The encoder, the losses and the optimizer.
        validator: Scores the tower on the validation images.
        split: The training and validation images.
        state: The state to start from, which is updated in place.
        output_paths: The paths of the checkpoint and the metrics.
        micro_batch_size: The number of images in one forward and backward computation.
        base_provenance: The provenance of the base's tower, if that tower was itself fine-tuned.
    """

    def __init__(
        self,
        *,
        train_step: TrainStep,
        validator: Validator,
        split: DatasetSplit,
        state: TrainerState,
        output_paths: OutputPaths,
        micro_batch_size: int,
        base_provenance: Provenance | None = None,
    ) -> None:
        self.train_step = train_step
        self.validator = validator
        self.split = split
        self.state = state
        self.output_paths = output_paths
        self.micro_batch_size = micro_batch_size
        self.base_provenance = base_provenance
        self.recipe = train_step.recipe
        self.distributed_context = train_step.distributed_context
        self.sampler = DeterministicSampler(split.train_dataset, split.train_indices, self.recipe)
        self.best_weights: dict[str, Tensor] = {}
        self._tracker: Tracker | None = None
        self._last_checkpoint_time = time.monotonic()
        self._new_image_error_count = 0
        self._consecutive_skip_count = 0

    def train(self, tracker: Tracker | None = None) -> None:
        """Train and validate up to the last step, and send each metrics record to `tracker`.

        Raises:
            TrainingInterruptedError: After SIGINT or SIGTERM, too many unreadable images or skipped updates, a
                step that does not fit in memory, or a failure to replace the checkpoint.
        """
        state = self.state
        self._tracker = tracker
        if not state.validations:
            self._validate()
        if not state.is_at_last_step:
            self._run_steps()
        elif not state.is_complete:
            self._validate()
            self.save_checkpoint()

    def load_checkpoint(self, checkpoint: TrainingCheckpoint) -> None:
        """Restore the weights, the optimizer state and the best weights."""
        self.train_step.load_checkpoint_tensors(checkpoint.read_optimizer_tensors())
        self.best_weights = checkpoint.read_best_weights()

    def save_checkpoint(self) -> None:
        """Write the checkpoint and the metrics, on the main process."""
        checkpoint_path = self.output_paths.checkpoint
        if self.distributed_context.is_main_process:
            try:
                save_checkpoint(
                    checkpoint_path, self.state, self.train_step.get_checkpoint_tensors(), self.best_weights
                )
                if not self.state.is_at_last_step:  # After the last step, the export writes the metrics.
                    save_metrics(self.output_paths, self.state.metrics_history, self.recipe.loss_weights)
            except EagleError as error:
                if not checkpoint_path.exists():
                    raise
                raise TrainingInterruptedError(
                    f"{error} Keep {checkpoint_path}: once the directory can be written, the same command resumes "
                    "from it."
                ) from error
        self._last_checkpoint_time = time.monotonic()

    def _run_steps(self) -> None:
        state, plan = self.state, self.state.plan
        device_config = self.train_step.device_config
        loader = self.train_step.build_loader(self.split.train_dataset, training=True)
        micro_batches = loader.iter_batches(
            self._iter_micro_batch_samples(range(state.global_step, plan.steps)),
            device_config.num_workers,
            pin_memory=device_config.is_gpu,
        )
        micro_batches_per_host = math.ceil(len(self._get_local_positions(0)) / self.micro_batch_size)
        accumulation_steps = self.train_step.host_count * micro_batches_per_host
        steps_per_epoch = max(1, len(self.split.train_indices) // plan.batch)
        with (
            _defer_signals() as received_signals,
            create_progress_bar("training", plan.steps, "step", state.global_step) as progress_bar,
        ):
            while not state.is_at_last_step:
                try:
                    record, is_signaled, is_checkpoint_due = self._run_step(
                        islice(micro_batches, accumulation_steps), received_signals
                    )
                except MicroBatchMemoryError as error:
                    self.save_checkpoint()
                    raise self._create_interruption(str(error)) from error
                progress_bar.set_postfix_str(self._format_progress(record), refresh=False)
                progress_bar.update()
                if state.is_at_last_step:  # A failure in the last validation must not lose any step.
                    self.save_checkpoint()
                should_validate = plan.should_validate(state.global_step, steps_per_epoch)
                if should_validate:
                    self._validate()
                stop_reason = self._get_stop_reason(is_signaled)
                if stop_reason or is_checkpoint_due or should_validate:
                    self.save_checkpoint()
                if stop_reason:
                    raise self._create_interruption(stop_reason)

    def _create_interruption(self, stop_reason: str) -> TrainingInterruptedError:
        return TrainingInterruptedError(
            f"{stop_reason}\nStep {self.state.global_step:,} of {self.state.plan.steps:,} is saved in "
            f"{self.output_paths.checkpoint}. Run the same command to resume."
        )

    def _run_step(
        self, micro_batches: Iterable[ImageBatch], received_signals: list[int]
    ) -> tuple[MetricsRecord, bool, bool]:
        """Run one step. Return its metrics, and whether any process has received a signal or is due a checkpoint."""
        plan = self.state.plan
        start_time = time.perf_counter()
        learning_rate = compute_learning_rate(
            self.state.global_step,
            peak_learning_rate=self.recipe.rate,
            warmup_steps=plan.warmup,
            total_steps=plan.steps,
        )
        output = self.train_step.step(micro_batches, plan.batch, learning_rate, self.micro_batch_size)
        is_checkpoint_due = time.monotonic() - self._last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS
        local_status = (output.losses, output.metrics, output.errors, bool(received_signals), is_checkpoint_due)
        losses, metrics, errors, signal_flags, checkpoint_flags = zip(
            *self.distributed_context.all_gather_json(local_status)
        )
        output = StepOutput(_sum_by_key(losses), output.update, list(chain(*errors)), _sum_by_key(metrics))
        record = self._record_step(output, learning_rate, time.perf_counter() - start_time)
        return record, any(signal_flags), any(checkpoint_flags)

    def _get_local_positions(self, step: int) -> range:
        """Return this process's shard of the sampler positions of the zero-based `step`."""
        batch_size = self.state.plan.batch
        first_position = step * batch_size + self.distributed_context.rank
        return range(first_position, (step + 1) * batch_size, self.distributed_context.world_size)

    def _iter_micro_batch_samples(self, steps: range) -> Iterator[list[SampleSpec]]:
        for step in steps:
            samples = list(self.sampler.iter_samples(self._get_local_positions(step)))
            for host_index in range(self.train_step.host_count):
                host_samples = [sample._replace(host_index=host_index) for sample in samples]
                for start in range(0, len(samples), self.micro_batch_size):
                    yield host_samples[start : start + self.micro_batch_size]

    def _record_step(self, output: StepOutput, learning_rate: float, seconds: float) -> MetricsRecord:
        """Update the state from `output`, the sum over all processes, and log and return the step's metrics."""
        state = self.state
        update = output.update
        state.global_step += 1
        state.training_seconds += seconds
        for message in output.errors:
            if message not in state.image_errors:
                state.image_errors.append(message)
                self._new_image_error_count += 1
                logger.warning(f"Skipped an unreadable image: {escape_control_characters(message)}")
        if update.skip_reason:
            self._consecutive_skip_count += 1
            state.skipped_step_count += 1
            logger.warning(f"Step {state.global_step}: the update was skipped, since {update.skip_reason}.")
        else:
            self._consecutive_skip_count = 0
        record = {
            "rate": learning_rate,
            **output.losses,
            **output.metrics,
            "gradient_norm": update.gradient_norm,
            "images_per_s": state.plan.batch / seconds,
        }
        self._log_metrics({name: value if math.isfinite(value) else None for name, value in record.items()})
        return record

    def _log_metrics(self, values: MetricsRecord) -> None:
        record = {"step": self.state.global_step, **values}
        self.state.metrics_history.append(record)
        if self._tracker:
            self._tracker(record)

    def _format_progress(self, record: MetricsRecord) -> str:
        total_loss = sum(weight * record.get(name, 0) for name, weight in self.recipe.loss_weights.items())
        text = f"loss {total_loss:.3f}, {format_decimal(record['images_per_s'])} images/s"
        # Without the anchor loss, the cosine distance is known only from the latest validation.
        validation = self.state.validations[-1]
        cosine_distance = record.get("anchor", 1 - validation.token_cosine if validation.step else None)
        return text if cosine_distance is None else f"{text}, cosine distance {cosine_distance:.4f}"

    def _get_stop_reason(self, is_signaled: bool) -> str | None:
        if self._new_image_error_count > max(MAX_IMAGE_ERRORS, len(self.split.train_indices) // 1000):
            return format_image_errors(self.state.image_errors)
        if self._consecutive_skip_count >= MAX_CONSECUTIVE_SKIPPED_STEPS:
            return (
                f"{self._consecutive_skip_count} consecutive updates were skipped. The learning rate "
                f"(`rate`: {self.recipe.rate:g}) may be far too high for this tower."
            )
        return "Interrupted by a signal." if is_signaled else None

    def _validate(self) -> None:
        state = self.state
        rows, token_cosine = self.validator.run_validation()
        scores = self.validator.score_rows(rows).compute_scores()
        validation = ValidationRecord(state.global_step, scores, token_cosine, rows)
        state.validations.append(validation)
        self._log_metrics({"validation": scores, "token_cosine": token_cosine})
        is_best = self._is_best(validation)
        if is_best and self.recipe.hand_over == "best":
            state.best_validation_index = len(state.validations) - 1
            self.best_weights = self.train_step.copy_weights()
        logger.info(_format_validation(validation, is_best))

    def _is_best(self, validation: ValidationRecord) -> bool:
        """Return whether `validation` scores at least as high as the best so far, and has no regression."""
        if validation.step == 0:
            return False
        task = self.validator.task
        baseline = self.state.validations[0]
        best = self.state.validations[self.state.best_validation_index or 0]
        is_highest = compute_selection_score(validation.scores, task) >= compute_selection_score(best.scores, task)
        return is_highest and not self.validator.find_regressions(baseline.rows, validation.rows)


def _sum_by_key(mappings: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: sum(other.get(key, 0) for other in mappings) for mapping in mappings for key in mapping}


def _format_validation(validation: ValidationRecord, is_best: bool) -> str:
    label = f"Step {validation.step:,}" if validation.step else "Original tower"
    scores = validation.scores
    parts = [f"{name} {scores[name]:.1f}" for name in DISPLAYED_VALIDATION_METRICS if scores.get(name) is not None]
    text = f"{label}: {', '.join(parts)}, cosine distance {1 - validation.token_cosine:.4f}"
    return f"{text} (best so far)" if is_best else text


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in the yielded list. The second of a kind raises `KeyboardInterrupt` immediately."""
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()

    def handle_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        if received_signals.count(signal_number) > 1:
            raise KeyboardInterrupt

    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
