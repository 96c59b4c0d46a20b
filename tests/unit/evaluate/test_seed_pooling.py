from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from eagle_swap.evaluate import Evaluation, HostReport, compare_paired
from eagle_swap.evaluate.candidates import CandidateTower
from eagle_swap.evaluate.held_out import HeldOutComparison
from eagle_swap.evaluate.metrics.seed_pooling import pool_results
from eagle_swap.evaluate.metrics.task_result import ReportExample, TaskResult, build_ratio_metrics
from eagle_swap.evaluate.seed_groups import compare_seed_groups, find_seed_groups
from eagle_swap.tower import Provenance


def build_result(scores, image_paths=None):
    scores = np.asarray(scores, dtype=float)
    return TaskResult(
        list(map(str, range(len(scores)))),
        np.zeros(len(scores)),
        scores,
        build_ratio_metrics(accuracy=scores),
        get_example=image_paths and (lambda index: ReportExample([image_paths[index]], "", "", "")),
    )


def build_candidate(name, seed, blend=1.0, trained_on=(), **recipe):
    provenance = Provenance("host", {}, None, None, None, {"recipe": {"seed": seed, **recipe}}, frozenset(trained_on))
    tower = SimpleNamespace(name=name, provenance=provenance, repository=SimpleNamespace(name=name))
    return CandidateTower(name, tower, blend)


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    paths = [tmp_path_factory.getbasetemp() / f"{index:012}.png" for index in range(20)]
    for index, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(index).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
    return paths


def compare_seeds(image_paths, scores, trained_on=()):
    """Compare towers that each have one of `scores` on every image with a baseline that has 0.5."""
    candidates = [
        build_candidate(f"s{seed}.pt", seed, trained_on=trained_on[: seed + 1]) for seed in range(len(scores))
    ]
    results = {candidate.key: build_result([score] * 20) for candidate, score in zip(candidates, scores)}
    comparison = HeldOutComparison(build_result([0.5] * 20, image_paths))
    evaluations = [comparison.evaluate(result, []) for result in results.values()]
    (pooled,) = compare_seed_groups(comparison, candidates, results, evaluations, [])
    return pooled


def test_pooled_interval_is_students_t_when_only_seeds_vary():
    gains = np.array([0.1, 0.14, 0.2, 0.12, 0.17])
    pooled = compare_paired(build_result([0.5] * 20), pool_results([build_result([0.5 + gain] * 20) for gain in gains]))
    expected = stats.ttest_1samp(100 * gains, 0).confidence_interval()
    assert pooled.change["accuracy"] == pytest.approx(100 * gains.mean())
    assert pooled.interval["accuracy"] == pytest.approx(tuple(expected), abs=0.4)


def test_pooled_interval_is_that_of_one_tower_when_only_images_vary():
    baseline, candidate = map(build_result, np.random.default_rng(0).random((2, 30)) < [[0.5], [0.7]])
    expected = compare_paired(baseline, candidate).interval["accuracy"]
    assert compare_paired(baseline, pool_results([candidate] * 3)).interval["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scores", "verdict", "overall_verdict"),
    [
        ([0.70, 0.71], "better", "better"),
        ([0.55, 0.95], "no measurable change", "no measurable change"),
        ([0.45, 0.05], "worse", "worse"),
        ([0.9, 0.9, 0.3], None, "no measurable change"),
    ],
)
def test_pooled_verdict_accounts_for_each_seed(image_paths, scores, verdict, overall_verdict):
    pooled = compare_seeds(image_paths, scores)
    assert pooled.verdict == verdict
    gain = Evaluation(20, 20, {}, {}, verdict="no measurable change" if verdict else "better")
    assert HostReport("host", {"first": pooled, "second": gain}).verdict == overall_verdict


def test_pooled_comparison_omits_the_images_of_any_seed(image_paths):
    assert compare_seeds(image_paths, [0.6, 0.7], trained_on=["coco:3", "coco:4"]).photos == 18


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ([("a.pt", 0), ("b.pt", 1), ("a.pt", 0, 0.5), ("b.pt", 1, 0.5)], [[0, 1], [2, 3]]),
        ([("a.pt", 0), ("a.last.pt", 0), ("b.pt", 1), ("b.last.pt", 1)], [[0, 2], [1, 3]]),
        ([("a.pt", 0), ("copy.pt", 0), ("b.pt", 1)], []),
        ([("a.pt", 0), ("b.pt", None), ("c.pt", 1)], [[0, 2]]),
    ],
)
def test_find_seed_groups_needs_equal_settings_and_distinct_seeds(candidates, expected):
    assert find_seed_groups([build_candidate(*arguments) for arguments in candidates]) == expected


def test_find_seed_groups_separates_recipes():
    assert find_seed_groups([build_candidate("a.pt", 0, rate=1e-3), build_candidate("b.pt", 1, rate=1e-4)]) == []
