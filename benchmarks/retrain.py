"""Measures records per second and peak memory of LLaVA's second stage.

    python benchmarks/retrain.py --legacy-python PYTHON [--json]
    python benchmarks/retrain.py --full-size [--tune lora] [--json]

The first runs eagle-swap and LLaVA's train.py, in the environment that has it, on one small random model. Its tower and
output layer have the same fraction of the work as in LLaVA-1.5-7B. The second runs only eagle-swap, on a random
LLaVA-1.5-7B on a GPU and on a tiny one on a CPU. Loading and saving are not timed.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import DEVICE, REPOSITORY_ROOT, create_parser, get_peak_memory_gb, print_results, run_process
from random_models import build_host

from eagle_swap.retrain import RetrainConfig
from eagle_swap.retrain.chat_template import ConversationTokenizer
from eagle_swap.retrain.conversations import read_conversations
from eagle_swap.retrain.packing import PackedMicroBatchDataset
from eagle_swap.runtime import DeviceConfig, DistributedContext
from helpers import llava_fixtures, tiny_models

SMALL_TOWER = tiny_models.build_layer_config(128, 512, 6, 2, image_size=336, patch_size=14)
SMALL_LANGUAGE_MODEL = tiny_models.build_layer_config(512, 1376, 8, 4, vocab_size=1000, max_position_embeddings=4096)


def write_records(directory: Path, record_count: int) -> Path:
    """Write images and records of mixed length, with a median of about 150 text tokens. One in 16 has no image."""
    tiny_models.write_coco(directory, record_count, size=(640, 480))
    rng, records = np.random.default_rng(0), []
    for index in range(record_count):
        turns = [" ".join(["a"] * int(1 + rng.lognormal(3.2, 1))) for _ in range(2 * rng.integers(1, 4))]
        if index % 16 == 15:
            records.append(llava_fixtures.build_record(None, *turns))
        else:
            records.append(llava_fixtures.build_record(f"s0-{index}.jpg", f"<image>\n{turns[0]}", *turns[1:]))
    path = directory / "records.json"
    path.write_text(json.dumps(records))
    return path


def compare_codebases(directory: Path, legacy_python: str, batch_size: int, step_count: int) -> dict[str, Any]:
    """Run `retrain-llava` with each codebase, with and without activation checkpointing."""
    llava_fixtures.write_components(directory, SMALL_TOWER, SMALL_LANGUAGE_MODEL)
    record_count = batch_size * step_count
    shared_options = {
        "--vit": directory / "tuned",
        "--language-model": directory / "language",
        "--projector": directory / "projector",
        "--data": write_records(directory, record_count),
        "--images": directory / "images",
        "--batch": batch_size,
    }
    results = {}
    for name, python, codebase, checkpointing_flag in (
        ("eagle_swap", sys.executable, "transformers", "--no-checkpointing"),
        ("eagle_swap_checkpointed", sys.executable, "transformers", "--checkpointing"),
        ("baseline", legacy_python, "original", "--no-checkpointing"),
        ("baseline_checkpointed", legacy_python, "original", "--checkpointing"),
    ):
        command = [python, "-m", "eagle_swap", "retrain-llava", "--json", checkpointing_flag]
        for option in {**shared_options, "--codebase": codebase, "--out": directory / name}.items():
            command += option
        process = run_process(command, PYTHONPATH=str(REPOSITORY_ROOT))
        seconds = json.loads(process.stdout)["seconds"]
        results[name] = {"records_per_s": record_count / seconds, "peak_gb": process.peak_gb}
    throughputs = {name: result["records_per_s"] for name, result in results.items()}
    return {
        "ratio_checkpointed": throughputs["eagle_swap_checkpointed"] / throughputs["baseline_checkpointed"],
        "ratio_not_checkpointed": throughputs["eagle_swap"] / throughputs["baseline"],
        **results,
    }


def measure_full_size(directory: Path, tuning_mode: str, batch_size: int, step_count: int) -> dict[str, Any]:
    """Train a random LLaVA in this process, with activation checkpointing."""
    # Imported here because the peak memory of a child process of `compare_codebases` starts at that of this process.
    from eagle_swap.retrain.model_preparation import prepare_for_training
    from eagle_swap.retrain.trainer import LlavaTrainer

    device_config = DeviceConfig.from_options()
    config = RetrainConfig(tuning_mode=tuning_mode, batch_size=batch_size)
    model, processor = build_host("llava", torch.float32 if tuning_mode == "all" else device_config.dtype)
    vision_config = model.config.vision_config
    image_token_count = (vision_config.image_size // vision_config.patch_size) ** 2
    with torch.device(DEVICE):
        model = prepare_for_training(model, config, gradient_checkpointing=True)
    records = read_conversations(write_records(directory, batch_size * step_count))
    tokenizer = ConversationTokenizer(processor.tokenizer, image_token_count, config.max_length)
    dataset = PackedMicroBatchDataset(records, config, 1, tokenizer, directory / "images", processor)
    learning_rate = config.get_peak_learning_rate(has_new_projector=False)
    trainer = LlavaTrainer(model, dataset, config, learning_rate, device_config, DistributedContext(), directory)
    history = trainer.train_or_resume(save_last_step=False)
    return {
        "tune": tuning_mode,
        "records_per_s": len(records) / history.seconds,
        "peak_gb": get_peak_memory_gb(),
        "losses": history.losses,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--legacy-python", help="the interpreter of an environment that has the llava package")
    mode.add_argument("--full-size", action="store_true")
    parser.add_argument("--tune", choices=["all", "lora", "projector"], default="lora", help="with --full-size")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temp_directory:
        if options.full_size:
            results = measure_full_size(Path(temp_directory), options.tune, options.batch, options.steps)
        else:
            results = compare_codebases(Path(temp_directory), options.legacy_python, options.batch, options.steps)
    print_results(results, options.json)


if __name__ == "__main__":
    main()
