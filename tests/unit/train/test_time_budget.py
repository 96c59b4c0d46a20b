"""Planning under a time limit, with the timings of a tiled SmolVLM on a CPU."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle_swap.train.throughput import ThroughputEstimate
from eagle_swap.train.time_budget import DurationModel, fit_time_budget, list_step_counts

THROUGHPUT = ThroughputEstimate(1, uncached_seconds_per_image=30, cached_seconds_per_image=10, cache_capacity=20)
MODEL = DurationModel(THROUGHPUT, 8, 3000, 3000, estimate_acceptance_seconds=lambda image_count: 15 * image_count)


def test_estimate_duration_shards_training_and_validation():
    # 80 uncached samples; two validations of 10 images, of which the second is cached; the acceptance check.
    assert MODEL.estimate_duration(10, 10) == (80 * 30, 10 * (20 + 5) + 10 * 5 + 150)
    assert replace(MODEL, world_size=2).estimate_duration(10, 10) == (40 * 30, 5 * (20 + 5) + 5 * 5 + 150)


def test_estimate_duration_counts_a_frozen_copy_in_every_validation():
    model = replace(MODEL, throughput=replace(THROUGHPUT, frozen_copy_seconds_per_image=50))
    assert model.estimate_duration(10, 10).checking_seconds == 2 * 10 * (50 + 5) + 150


@given(st.integers(25, 1500))
def test_fit_time_budget_uses_the_budget_with_at_most_a_third_for_checking(minutes):
    step_count, image_count = fit_time_budget(MODEL, list_step_counts(MODEL, 1), 256, 60 * minutes)
    duration = MODEL.estimate_duration(step_count, image_count)
    assert 0.8 * 60 * minutes < duration.total_seconds <= 60 * minutes
    assert duration.checking_seconds <= 20 * minutes and image_count >= 10


@pytest.mark.parametrize(("held_out_count", "expected_count"), [(256, 10), (4, 4)])
def test_fit_time_budget_keeps_the_images_of_a_verdict_when_nothing_fits(held_out_count, expected_count):
    assert fit_time_budget(MODEL, list_step_counts(MODEL, 1), held_out_count, 1) == (1, expected_count)


def test_fit_time_budget_keeps_all_validation_images_when_the_run_fits():
    assert fit_time_budget(MODEL, [2], 256, MODEL.estimate_duration(2, 256).total_seconds) == (2, 256)
