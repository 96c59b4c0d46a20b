import math

import pytest
import torch

from eagle_swap.inference import InferenceEngine
from eagle_swap.runtime import DeviceConfig, limit_gpu_memory, measure_peak_memory_fraction
from helpers.runners import load_fp32_runner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_measure_peak_memory_fraction_is_relative_to_the_limit():
    device = DeviceConfig.from_options().device

    def measure_allocation(gigabytes):
        return measure_peak_memory_fraction(
            device, lambda: torch.empty(gigabytes * 10**9, dtype=torch.uint8, device=device)
        )

    with limit_gpu_memory(device, 4):
        assert 0.5 <= measure_allocation(2) < 1
        assert math.isinf(measure_allocation(5))


def test_token_budget_is_relative_to_the_limit(get_model_directory):
    runner = load_fp32_runner(get_model_directory("llava"), device="cuda")
    config = runner.language_config
    bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * 4
    limit_bytes = torch.cuda.memory_allocated() + 3 * 100 * bytes_per_token
    with limit_gpu_memory(runner.device, limit_bytes / 1e9):
        assert InferenceEngine(runner).token_budget == pytest.approx(100, abs=1)
