"""Measures a host-guided recipe's speed and memory, beside the same losses written the usual way on transformers.

    python benchmarks/guided.py [--hosts llava instructblip] [--recipe guided] [--no-baseline] [--gpu-memory 24]
    python benchmarks/guided.py --hosts smolvlm-256m --batch 4 --steps 3 [--data instances.json] [--json]

`llava` and `instructblip` have random weights: LLaVA-1.5-7B and InstructBLIP-Vicuna-7B in bf16 on a GPU, and tiny ones
on a CPU, where only a real host gives a meaningful ratio. Each trainer runs in a separate process, untiled, on the
same weights and samples. Steps are timed with data loading and the optimizer; the first is excluded.
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import BENCHMARK_DIRECTORY, create_parser, print_results, run_process
from guided_config import VALIDATION_IMAGE_COUNT, GuidedConfig
from random_models import HOST_BUILDERS

from eagle_swap.train import Recipe
from eagle_swap.train.api import DEFAULT_HOST_RECIPE
from helpers import tiny_models

CLASS_COUNT = 80


def run_trainer(script_name: str, config: GuidedConfig) -> dict[str, Any]:
    """Run a trainer's script in a new process, and return its measurements with the throughput."""
    stdout = run_process([sys.executable, BENCHMARK_DIRECTORY / script_name, config.to_json()]).stdout
    measurements = json.loads(stdout.splitlines()[-1])
    results = {
        "images_per_s": config.batch_size / statistics.mean(measurements.pop("step_seconds")[1:]),
        **measurements,
    }
    print(config.host, script_name, json.dumps(results), file=sys.stderr, flush=True)
    return results


def compare_results(eagle_swap: dict[str, Any], baseline: dict[str, Any]) -> dict[str, Any]:
    loss_pairs = zip(eagle_swap["losses"], baseline["losses"])
    return {
        "ratio": eagle_swap["images_per_s"] / baseline["images_per_s"],
        "peak_memory_ratio": eagle_swap["peak_gb"] / baseline["peak_gb"],
        "max_relative_loss_difference": max(abs(loss / expected - 1) for loss, expected in loss_pairs),
        "eagle_swap": eagle_swap,
        "baseline": baseline,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--hosts", nargs="+", default=list(HOST_BUILDERS), help="these, or any --base of `train`")
    parser.add_argument(
        "--recipe", default=DEFAULT_HOST_RECIPE, help="a recipe without mask losses [default: %(default)s]"
    )
    parser.add_argument("--data", help="a COCO instances file [default: generated images of 80 classes]")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--gpu-memory", type=float, help="eagle-swap's limit on GPU memory in GB, including the host")
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args(arguments)
    if options.steps < 2:
        parser.error(f"--steps must be at least 2, since the first is not timed, not {options.steps}.")
    if Recipe.load(options.recipe).requirements.text_encoder:
        parser.error(f"--recipe must have no mask loss, but {options.recipe} has one. train.py measures those.")
    results = {"recipe": options.recipe, "batch": options.batch, "gpu_memory": options.gpu_memory}
    with tempfile.TemporaryDirectory() as temp_directory:
        class_names = [f"thing {index}" for index in range(CLASS_COUNT)]
        # Enough images for every class to occur, and for no image to be trained on twice.
        image_count = max(CLASS_COUNT, options.steps * options.batch) + VALIDATION_IMAGE_COUNT
        data_path = options.data or tiny_models.write_coco(Path(temp_directory), image_count, class_names, (640, 480))
        for host in options.hosts:
            config = GuidedConfig(
                host, str(data_path), options.recipe, options.batch, options.steps, options.gpu_memory
            )
            eagle_swap = run_trainer("guided_eagle_swap.py", config)
            if options.no_baseline:
                results[host] = {"eagle_swap": eagle_swap}
            else:
                results[host] = compare_results(eagle_swap, run_trainer("guided_baseline.py", config))
    print_results(results, options.json)


if __name__ == "__main__":
    main()
