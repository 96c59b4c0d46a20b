import math
from types import SimpleNamespace

import pytest
from PIL import Image

from eagle_swap.runtime import DeviceConfig
from eagle_swap.train import Recipe, throughput
from eagle_swap.train.throughput import measure_throughput
from eagle_swap.train.view import TileStatistics, compute_tile_statistics
from helpers.tiny_models import write_coco
from helpers.train_steps import build_train_step


def record_trials(train_step, monkeypatch):
    """Return a list that receives the tile counts of each backward pass's batches, and its checkpointing flag."""
    trials = []
    run_backward = train_step.backward

    def record_backward(batches, batch_size):
        trials.append(([batch.tile_counts for batch in batches], train_step.encoder.checkpointing))
        return run_backward(batches, batch_size)

    monkeypatch.setattr(train_step, "backward", record_backward)
    return trials


def simulate_gpu(monkeypatch, memory_fractions):
    def measure_stub_fraction(_device, action):
        action()
        return memory_fractions.pop(0)

    monkeypatch.setattr(DeviceConfig, "is_gpu", True)
    monkeypatch.setattr(DeviceConfig, "synchronize", lambda _: None)
    monkeypatch.setattr(throughput, "measure_peak_memory_fraction", measure_stub_fraction)


def create_split(train_step):
    return SimpleNamespace(train_dataset=train_step.dataset, train_indices=train_step.dataset.with_masks())


@pytest.fixture
def tiled_step(get_model_directory, tmp_path):
    """A step on 30 images of 3 tiles, except that image 19 has 5, with its tile statistics."""
    coco_path = write_coco(tmp_path, 30, size=(96, 32))
    coco_path.write_text(
        coco_path.read_text().replace('19.jpg", "width": 96, "height": 32', '19.jpg", "width": 96, "height": 96')
    )
    Image.new("RGB", (96, 96)).save(tmp_path / "images" / "s0-19.jpg")
    train_step, loader = build_train_step(
        get_model_directory("idefics3"), coco_path, Recipe(guide=1), "cpu", tiles=True
    )
    return train_step, compute_tile_statistics(loader, train_step.dataset.with_masks())


def test_measure_throughput_returns_a_tested_size_and_leaves_no_gradient(get_model_directory, coco_path, monkeypatch):
    train_step, _ = build_train_step(get_model_directory("clip"), coco_path, Recipe(contrastive=1), "cpu")
    trials = record_trials(train_step, monkeypatch)
    simulate_gpu(monkeypatch, [math.inf, 0.9, 0.5])
    assert measure_throughput(train_step, create_split(train_step), 8, TileStatistics()).micro_batch_size == 8
    assert train_step.encoder.checkpointing
    assert trials[:3] == [([[1] * 8] * 2, False), ([[1] * 4] * 2, False), ([[1] * 8] * 2, True)]
    assert all(weight.grad is None for weight in train_step.trainable_weights.values())


def test_measure_throughput_searches_gpu_memory_with_the_most_tiles(tiled_step, monkeypatch):
    train_step, statistics = tiled_step
    assert (statistics.mean_count, statistics.max_count, statistics.max_image_index) == (3, 5, 19)
    train_step.encoder.tile_batch_size = 12
    trials = record_trials(train_step, monkeypatch)
    simulate_gpu(monkeypatch, [math.inf, 0.5])
    assert measure_throughput(train_step, create_split(train_step), 8, statistics).micro_batch_size == 1
    assert trials[:2] == [([[5, 5]] * 2, False), ([[5]] * 2, False)]


def test_measure_throughput_runs_the_frozen_blocks_on_one_tiled_image_in_chunks_on_a_cpu(tiled_step):
    train_step, statistics = tiled_step
    train_step.encoder.tile_batch_size = 2
    tile_counts = []
    train_step.encoder.get_blocks()[0].register_forward_hook(lambda _block, _, output: tile_counts.append(len(output)))
    assert measure_throughput(train_step, create_split(train_step), 8, statistics).micro_batch_size == 1
    assert tile_counts in ([2, 1], [2, 1] * 2)  # A short trial is repeated.
