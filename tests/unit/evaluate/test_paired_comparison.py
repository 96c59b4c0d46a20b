"""The paired statistics and the verdict rule."""

import json

import numpy as np
import pytest

from eagle_swap import EagleError
from eagle_swap.data import read_coco
from eagle_swap.evaluate import (
    compare_paired,
    score_binary_answers,
    score_mask_predictions,
)
from eagle_swap.evaluate.metrics.answer_form import parse_yes_no
from eagle_swap.inference import GenerationOutput
from helpers.evaluation_fixtures import score_decisions, spell_decisions

LABELS = np.arange(200) % 2 == 0


def score_texts(texts, margins=None, labels=LABELS):
    answers = list(map(GenerationOutput, texts, [None] * len(texts) if margins is None else margins))
    return score_binary_answers([str(index) for index in range(len(labels))], labels, answers)


def flip_first(count):
    return LABELS ^ (np.arange(len(LABELS)) < count)


@pytest.mark.parametrize("gain_count", [1, 4])
def test_compare_paired_finds_no_change_when_few_answers_improve(gain_count):
    result = compare_paired(
        score_decisions([True] * 135, np.arange(135) < 30),
        score_decisions([True] * 135, np.arange(135) < 30 + gain_count),
    )
    assert result.verdict == "no measurable change" and "No measurable change" in result.summary
    excludes_zero = result.interval["accuracy"][0] > 0
    assert excludes_zero == (gain_count == 4)
    # Four changes of one sign have a two-sided p of 2 / 2**4.
    assert ("the permutation test does not rule out chance (p = 0.1" in result.summary) == excludes_zero


def test_compare_paired_resamples_images_rather_than_questions():
    labels, before, after = [True] * 600, np.arange(600) >= 18, [True] * 600
    assert compare_paired(score_decisions(labels, before), score_decisions(labels, after)).verdict == "better"
    assert compare_paired(score_decisions(labels, after), score_decisions(labels, before)).verdict == "worse"
    assert (
        compare_paired(score_decisions(labels, before, 6), score_decisions(labels, after, 6)).verdict
        == "no measurable change"
    )


def test_compare_paired_has_low_false_positive_rate_on_noise():
    rng, labels = np.random.default_rng(0), [True] * 180
    runs = (
        [score_decisions(labels, rng.random(180) < np.repeat(rng.random(60), 3), 3) for _ in range(2)]
        for _ in range(100)
    )
    assert sum(compare_paired(*pair).verdict != "no measurable change" for pair in runs) <= 9


def test_compare_paired_identifies_threshold_shift():
    labels = np.arange(1000) % 2 == 0
    margins = labels * 2.0 + np.random.default_rng(0).normal(size=1000)
    always_yes = compare_paired(score_decisions(labels, margins > 1), score_decisions(labels, [True] * 1000))
    assert always_yes.after["yes_rate"] == always_yes.after["recall"] == 100 and always_yes.verdict == "worse"
    shifted = compare_paired(
        score_decisions(labels, margins > 0, margins=margins), score_decisions(labels, margins > 1, margins=margins - 1)
    )
    assert shifted.change["auc"] == 0 and "merely says no more often" in shifted.summary


def test_compare_paired_raises_when_labels_differ():
    with pytest.raises(EagleError, match="different questions or labels"):
        compare_paired(score_decisions([True, False], [True, True]), score_decisions([True, True], [True, True]))


def test_verdict_is_better_for_real_gain_in_any_letter_case():
    before, after = score_texts(spell_decisions(flip_first(60))), score_texts(spell_decisions(flip_first(10), "YES"))
    assert compare_paired(before, after).verdict == "better"
    assert (compare_paired(after, before).verdict, compare_paired(after, before).regressions) == ("worse", ["accuracy"])


def test_verdict_is_better_for_real_gain_with_few_unreadable_answers():
    texts = ["", "Maybe", *spell_decisions(flip_first(60))[2:]]
    assert compare_paired(score_texts(texts), score_texts(spell_decisions(flip_first(10)))).verdict == "better"


def test_verdict_is_not_better_when_auc_regresses():
    noise = np.random.default_rng(0).normal(size=200)
    before = score_texts(spell_decisions(flip_first(60)), LABELS * 2 + noise)
    result = compare_paired(before, score_texts(spell_decisions(flip_first(10)), LABELS + noise))
    assert (result.verdict, result.regressions) == (None, ["auc"]) and "But auc fell" in result.summary
    assert json.loads(json.dumps(result.as_dict()))["verdict"] is None
    assert compare_paired(before, score_texts(spell_decisions(flip_first(60)), LABELS + noise)).verdict == "worse"


def test_verdict_reports_no_regression_when_recall_is_traded_for_precision():
    before, cautious = score_texts(["Yes"] * 200), LABELS & (np.arange(200) >= 60)
    result = compare_paired(before, score_texts(spell_decisions(cautious)))
    assert result.change["accuracy"] == pytest.approx(35) and (result.verdict, result.regressions) == (None, [])
    result = compare_paired(before, score_texts(["No"] * 200))
    assert result.verdict == "no measurable change" and result.after["precision"] is None


@pytest.mark.parametrize("no", ["NO", "", "There isn't one", "No\n", "**No**", "No</s>", "no!", "None", "I don't know"])
def test_verdict_is_none_and_score_is_official_when_only_form_changes(no):
    decisions = LABELS | (np.arange(200) < 40)
    irregular, plain = score_texts(spell_decisions(decisions, no=no)), score_texts(spell_decisions(decisions))
    result = compare_paired(irregular, plain)
    assert result.change["accuracy"] == pytest.approx(40)
    assert result.verdict is None and "form of the answers" in result.summary
    assert compare_paired(plain, irregular).verdict == (None if parse_yes_no(no) is False else "worse")


def test_verdict_is_none_when_form_change_hides_regression():
    before = ["NO" if index < 60 and not label else "Yes" if label else "No" for index, label in enumerate(LABELS)]
    result = compare_paired(score_texts(before), score_texts(spell_decisions(LABELS | (np.arange(200) < 60))))
    assert result.change["accuracy"] == 0 and result.verdict is None and "are worse" in result.summary


def test_verdict_is_not_better_when_empty_answers_count_as_correct():
    before = spell_decisions(LABELS & (np.arange(200) >= 80))
    result = compare_paired(score_texts(before), score_texts(spell_decisions(LABELS, yes="")))
    assert result.after["accuracy"] == 100 and (result.verdict, result.regressions) == (None, ["readable"])


@pytest.mark.parametrize("image_count", [1, 2, 9])
def test_compare_paired_omits_verdict_and_interval_with_too_few_images(image_count):
    clusters = [str(index % image_count) for index in range(200)]
    before, after = (
        score_binary_answers(clusters, LABELS, list(map(GenerationOutput, spell_decisions(decisions))))
        for decisions in (~LABELS, LABELS)
    )
    result = compare_paired(before, after)
    assert (result.verdict, result.interval, result.change["accuracy"]) == (None, {}, 100)
    assert result.summary.startswith("Too few images for a verdict")
    assert result.format_rows()[:2] == [["", "before", "after", "change"], ["accuracy", "0.0", "100.0", "+100.0"]]


def test_verdict_is_not_better_when_mask_accuracy_loses_rare_classes(coco_path):
    dataset, labels = read_coco(coco_path, None, "labels"), [0] * 12 + [1, 2]
    before = [(image, label, label or int(index < 6)) for image in range(40) for index, label in enumerate(labels)]
    result = compare_paired(
        score_mask_predictions(dataset, before),
        score_mask_predictions(dataset, [(image, label, 0) for image, label, _ in before]),
    )
    assert result.change["accuracy"] > 0 and (result.verdict, result.regressions) == (None, ["mean_accuracy"])
