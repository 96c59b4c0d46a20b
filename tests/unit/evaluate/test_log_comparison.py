"""`eagle-swap compare` on logs in the format that lmms-eval 0.7.3 writes."""

import json

import pytest

from eagle_swap.errors import ConfigError, DataError
from eagle_swap.evaluate import compare_logs
from helpers.cli import run_json_command
from helpers.evaluation_fixtures import write_json_lines

DATE = "20260101_120000"


def write_log(directory, values, task="task", higher_is_better=None):
    directory.mkdir()
    records = [
        {"doc_id": index, "target": "a", "filtered_resps": "a", "doc_hash": "0", "input": f"Is {index} odd?", **fields}
        for index, fields in enumerate(values)
    ]
    if higher_is_better:
        (directory / f"{DATE}_results.json").write_text(json.dumps({"higher_is_better": {task: higher_is_better}}))
    return write_json_lines(directory / f"{DATE}_samples_{task}.jsonl", records[::-1])


def write_scores(tmp_path, metric, before, after, **options):
    return [
        write_log(tmp_path / name, [{metric: score} for score in scores], **options)
        for name, scores in (("before", before), ("after", after))
    ]


def list_pope_values(responses):
    values = []
    for index, response in enumerate(responses):
        label = ("yes", "no")[index % 2]
        value = {"question_id": index + 1, "score": float(response.lower() == label), "ground_truth": label}
        metrics = dict.fromkeys(("pope_yes_ratio", "pope_accuracy", "pope_f1_score"), value)
        values.append({"target": label, "filtered_resps": response, **metrics})
    return values


@pytest.mark.parametrize(
    "wrap_score",
    [float, bool, str, lambda score: {"score": score}, lambda score: {"pred": "BA"[score], "answer": "A"}],
    ids=["number", "boolean", "text", "object", "letters"],
)
def test_compare_pairs_samples_for_each_form_of_score(wrap_score, tmp_path):
    paths = write_scores(tmp_path, "exact_match", *(map(wrap_score, run) for run in ([0, 1] * 20, [1] * 40)))
    result = run_json_command("compare", paths[0], paths[1].parent)
    assert (result["verdict"], result["change"], result["fixed"]) == ("better", {"exact_match": 50}, 20)


@pytest.mark.parametrize(
    ("metric", "recorded", "option", "expected_verdict"),
    [
        ("mae", None, None, "worse"),
        ("overall_score", {"overall_score": False}, None, "worse"),
        ("mae", {"mae": True}, None, "better"),
        ("custom", None, True, "worse"),
        ("mae", {"mae": False}, False, "better"),
    ],
)
def test_compare_logs_takes_direction_from_option_record_or_name(metric, recorded, option, expected_verdict, tmp_path):
    paths = write_scores(tmp_path, metric, [2.0] * 20, [3.5] * 20, higher_is_better=recorded)
    result = compare_logs(*paths, lower_is_better=option)
    assert (result.verdict, result.change[metric]) == (expected_verdict, pytest.approx(1.5))
    assert result.fixed == (20 if expected_verdict == "better" else 0)


@pytest.mark.parametrize("metric", ["custom", "toxicity_score"])
def test_compare_logs_raises_when_direction_is_unknown(metric, tmp_path):
    with pytest.raises(ConfigError, match="--lower-is-better"):
        compare_logs(*write_scores(tmp_path, metric, [0] * 20, [1] * 20))


@pytest.mark.parametrize(
    ("before", "after", "expected_verdict"),
    [
        (["Yes", "Yes"], ["Yes", "No"], "better"),
        (["Yes.", "No."], ["Yes", "No"], None),
        (["Yes"] * 6, ["No", "No", "Yes", "No", "Yes", "No"], None),
    ],
    ids=["content", "form", "bias"],
)
def test_compare_logs_applies_yes_no_checks_to_pope(before, after, expected_verdict, tmp_path):
    paths = [
        write_log(tmp_path / name, list_pope_values(responses * (120 // len(responses))))
        for name, responses in (("before", before), ("after", after))
    ]
    result = compare_logs(*paths)
    assert (result.verdict, result.photos) == (expected_verdict, 20)
    assert "pope_accuracy" in result.before and "pope_f1_score" not in result.before
    assert any("before, 120 are correct in a form" in note for note in result.notes) == ("Yes." in before)


def test_compare_logs_finds_loss_in_metric_of_other_samples(tmp_path):
    def list_values(cognition_score):
        parts = [("mme_perception_score", 1.0)] * 40 + [("mme_cognition_score", cognition_score)] * 24
        return [
            {name: {"question_id": f"{index // 2}.png", "score": score}} for index, (name, score) in enumerate(parts)
        ]

    result = compare_logs(write_log(tmp_path / "a", list_values(1.0)), write_log(tmp_path / "b", list_values(0.0)))
    assert (result.verdict, result.regressions, result.photos) == ("worse", ["mme_cognition_score"], 32)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"doc_id": 99}, "lacks doc_id 99"),
        ({"doc_id": 1}, "doc_id 1 more than once"),
        ({"doc_id": None}, "not a sample of lmms-eval"),
        ({"target": "b"}, "its target is 'a'"),
        ({"input": "Is it red?"}, "its prompt"),
        ({"doc_hash": "1"}, "its doc_hash"),
        ({"acc": float("nan")}, "doc_id 0, has the acc nan"),
    ],
)
def test_compare_logs_raises_when_one_sample_differs(fields, expected_message, tmp_path):
    before = write_log(tmp_path / "before", [{"acc": 1}] * 12)
    after = write_log(tmp_path / "after", [{"acc": 1, **fields}] + [{"acc": 1}] * 11)
    with pytest.raises(DataError, match=expected_message):
        compare_logs(before, after)


def test_compare_logs_raises_when_task_scores_only_whole_runs(tmp_path):
    values = [{"pred": "A cat.", "answer": ["A dog."]}] * 12
    with pytest.raises(DataError, match="No metric has a finite score"):
        compare_logs(*write_scores(tmp_path, "coco_CIDEr", values, values))


def test_compare_logs_reads_object_of_early_releases(tmp_path):
    for name, score in (("before", 0.5), ("after", 0.25)):
        logs = [{"doc_id": index, "doc": {"image_id": index // 2}, "custom": score} for index in range(24)]
        metric_list = [{"metric": "custom", "higher_is_better": False}]
        (tmp_path / name).write_text(json.dumps({"model_configs": {"metric_list": metric_list}, "logs": logs}))
    result = compare_logs(tmp_path / "before", tmp_path / "after")
    assert (result.verdict, result.photos) == ("better", 12)
