"""Measures POPE questions and captions per second, beside `generate` at batch size 1 and at its best batch size.

    python benchmarks/pope.py [--hosts llava qwen3_vl ...] [--captions 48]         # random weights, generated images
    python benchmarks/pope.py --model smolvlm-256m --questions FILE --images DIR   # real weights

On a GPU the random hosts have the sizes of released models, in fp16. On a CPU they are tiny, or with `--depth-divisor`
they have the released widths and a fraction of the layers. They never generate an end token, so both sides answer with
two tokens, like a real `Yes` and its end token. A host tiles with `--tiles`, or if it always does.
Loading is not timed.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from common import DEVICE, HAS_GPU, create_parser, get_peak_memory_gb, print_results, release_memory, time_call
from PIL import Image
from random_models import HOST_BUILDERS

from eagle_swap.adapters import ModelRunner, TransformersPreprocessor, create_runner, load_runner, resolve_host
from eagle_swap.data.images import list_images
from eagle_swap.evaluate import read_questions
from eagle_swap.evaluate.tasks.chair import DEFAULT_PROMPT
from eagle_swap.evaluate.view import detect_runner_tiling
from eagle_swap.inference import InferenceConfig, InferenceEngine
from eagle_swap.runtime import DeviceConfig
from eagle_swap.swap import HostTiling
from helpers import tiny_models
from helpers.hosts import GENERIC_HOSTS

BUILDERS = {**HOST_BUILDERS, **GENERIC_HOSTS}
QUESTIONS_PER_IMAGE = 6
CAPTION_TOKEN_COUNT = 128

Requests = Sequence[tuple[Path, str]]


def build_shallow_host(host_name: str, depth_divisor: int) -> tuple[Any, Any]:
    """Return a host of the released widths, with its layer counts and vocabulary size divided by `depth_divisor`."""
    with torch.device("meta"):
        model, processor = BUILDERS[host_name](full=True)
    vision_config, text_config = model.config.vision_config, model.config.text_config
    depth_name = "depth" if hasattr(vision_config, "depth") else "num_hidden_layers"
    setattr(vision_config, depth_name, max(2, round(getattr(vision_config, depth_name) / depth_divisor)))
    for name in ("fullatt_block_indexes", "deepstack_visual_indexes"):
        if hasattr(vision_config, name):
            setattr(vision_config, name, [0])
    text_config.num_hidden_layers = max(1, round(text_config.num_hidden_layers / depth_divisor))
    if getattr(text_config, "layer_types", None):
        text_config.layer_types = text_config.layer_types[: text_config.num_hidden_layers]
    text_config.vocab_size = max(len(processor.tokenizer), text_config.vocab_size // depth_divisor)
    dtype = DeviceConfig.from_options().dtype
    return tiny_models.build_random_model(type(model).__name__, model.config, dtype, seed=0), processor


@torch.no_grad()
def build_random_runner(host_name: str, depth_divisor: int | None) -> ModelRunner:
    """Build a random host that generates only words of its tokenizer, so that equal answers mean equal tokens."""
    with torch.device(DEVICE):
        if depth_divisor:
            model, processor = build_shallow_host(host_name, depth_divisor)
        else:
            model, processor = BUILDERS[host_name](full=HAS_GPU, dtype=torch.float16 if HAS_GPU else torch.float32)
    output_weight = model.get_output_embeddings().weight
    output_weight[len(processor.tokenizer) :] = 0
    output_weight[[index for index in processor.tokenizer.added_tokens_decoder if index < len(output_weight)]] = 0
    return create_runner(model, processor)


def generate_baseline(engine: InferenceEngine, requests: Requests, batch_size: int, max_new_tokens: int) -> list[str]:
    """Answer `requests` with the processor and `generate` of the engine's host, in left-padded batches."""
    runner = engine.runner
    model, processor = runner.model, runner.processor
    preprocessor = runner.build_image_preprocessor(split_tiles=engine.config.tiles)
    answers = []
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        images = [Image.open(image_path).convert("RGB") for image_path, _ in batch]
        prompts = [runner.format_prompt(prompt) for _, prompt in batch]
        padding_kwargs = {"padding": True, "padding_side": "left"}
        if isinstance(preprocessor, TransformersPreprocessor):
            inputs = preprocessor.call_processor(images, prompts, **padding_kwargs)
        else:
            inputs = processor(images=images, text=prompts, return_tensors="pt", **padding_kwargs)
        inputs.pop("labels", None)
        output_ids = model.generate(**inputs.to(DEVICE, model.dtype), max_new_tokens=max_new_tokens, do_sample=False)
        answers += processor.batch_decode(output_ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [answer.strip() for answer in answers]


def compare_throughput(
    engine: InferenceEngine, requests: Requests, baseline_counts: Mapping[int, int]
) -> dict[str, Any]:
    """Time `engine` on `requests`, and the baseline on the first `baseline_counts[batch_size]` of them."""
    max_new_tokens = engine.config.max_new_tokens
    release_memory()
    seconds, outputs = time_call(engine.generate_for_paths, requests)
    throughput, peak_gb = len(requests) / seconds, get_peak_memory_gb()
    baseline_throughputs, equal_percentages = {}, {}
    for batch_size, request_count in baseline_counts.items():
        baseline_requests = requests[:request_count]
        if batch_size > len(baseline_requests):
            continue
        try:
            if HAS_GPU or batch_size == 1:
                generate_baseline(engine, baseline_requests[:batch_size], batch_size, 2)  # Warm-up.
            seconds, answers = time_call(generate_baseline, engine, baseline_requests, batch_size, max_new_tokens)
        except torch.cuda.OutOfMemoryError:
            break
        baseline_throughputs[batch_size] = len(answers) / seconds
        equal_count = sum(output.text == answer for output, answer in zip(outputs, answers))
        equal_percentages[batch_size] = 100 * equal_count / len(answers)
    return {
        "per_s": throughput,
        "peak_gb": peak_gb,
        "baseline_per_s_by_batch": baseline_throughputs,
        "ratio_batch_1": throughput / baseline_throughputs[1],
        "ratio_best": throughput / max(baseline_throughputs.values()),
        "equal_answers_percent": equal_percentages,
        "distinct_answers": len({output.text for output in outputs}),
    }


def measure_questions(
    engine: InferenceEngine, questions_path: Path, image_directory: Path, question_count: int, baseline_count: int
) -> dict[str, Any]:
    requests = [
        (image_directory / question.image, engine.runner.question_template.format(question=question.text))
        for question in read_questions(questions_path)[:question_count]
    ]
    warmup_count = len(requests) // QUESTIONS_PER_IMAGE if HAS_GPU else QUESTIONS_PER_IMAGE
    engine.generate_for_paths(requests[:warmup_count])
    if HAS_GPU:
        baseline_counts = {size: max(baseline_count, 3 * size) for size in (1, 8, 24, 48)}
    else:
        baseline_counts = dict.fromkeys((1, QUESTIONS_PER_IMAGE), baseline_count)
    return compare_throughput(engine, requests, baseline_counts)


def measure_captions(engine: InferenceEngine, image_directory: Path, image_count: int) -> dict[str, Any]:
    """The baseline captions two images at batch size 1, and one batch of each larger size up to `image_count`."""
    requests = [(image_directory / name, DEFAULT_PROMPT) for name in list_images(image_directory)[:image_count]]
    baseline_counts = {1: 2, **{size: size for size in ((16, 48, 96, 192) if HAS_GPU else (4, 16, 48))}}
    return compare_throughput(engine, requests, baseline_counts)


def measure_host(
    runner: ModelRunner,
    questions_path: Path,
    image_directory: Path,
    question_count: int,
    caption_count: int,
    max_answer_tokens: int,
    tiles: bool,
    baseline_count: int,
) -> dict[str, Any]:
    tiles = tiles or detect_runner_tiling(runner) is HostTiling.ALWAYS
    results = {}
    if question_count:
        engine = InferenceEngine(runner, InferenceConfig(tiles, max_new_tokens=max_answer_tokens))
        results["questions"] = measure_questions(
            engine, questions_path, image_directory, question_count, baseline_count
        )
    if caption_count:
        engine = InferenceEngine(runner, InferenceConfig(tiles, max_new_tokens=CAPTION_TOKEN_COUNT))
        results["captions"] = measure_captions(engine, image_directory, caption_count)
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--hosts", nargs="+", choices=list(BUILDERS), default=list(HOST_BUILDERS))
    parser.add_argument("--model", help="a real host, instead of --hosts")
    parser.add_argument("--questions", type=Path, help="with --model: a POPE question file")
    parser.add_argument("--images", type=Path, help="with --model: its image directory")
    parser.add_argument("--count", type=int, default=1500 if HAS_GPU else 240, help="the number of questions")
    parser.add_argument("--baseline-count", type=int, default=18, help="the number of questions for the baseline")
    parser.add_argument("--captions", type=int, default=0, help="the number of images to caption")
    parser.add_argument("--tiles", action="store_true", help="let the processor split images into tiles")
    parser.add_argument("--depth-divisor", type=int, help="with --hosts: divide the released layer counts by this")
    options = parser.parse_args(arguments)
    results = {}
    if options.model:
        if options.questions is None or options.images is None:
            parser.error("--model requires --questions and --images.")
        runner = load_runner(resolve_host(options.model), DeviceConfig.from_options())
        results[options.model] = measure_host(
            runner,
            options.questions,
            options.images,
            options.count,
            options.captions,
            max_answer_tokens=32,
            tiles=options.tiles,
            baseline_count=options.baseline_count,
        )
    else:
        with tempfile.TemporaryDirectory() as temp_directory:
            image_count = max(1, options.count // QUESTIONS_PER_IMAGE, options.captions)
            data_path = tiny_models.write_coco(Path(temp_directory), image_count, size=(640, 480))
            questions_path, image_directory = tiny_models.write_pope(data_path), data_path.with_name("images")
            for host_name in options.hosts:
                runner = build_random_runner(host_name, options.depth_divisor)
                results[host_name] = measure_host(
                    runner,
                    questions_path,
                    image_directory,
                    options.count,
                    options.captions,
                    max_answer_tokens=2,
                    tiles=options.tiles,
                    baseline_count=options.baseline_count,
                )
                print(host_name, json.dumps(results[host_name]), file=sys.stderr, flush=True)
                del runner
                release_memory()
    print_results(results, options.json)


if __name__ == "__main__":
    main()
