"""`score amber` and `eval amber`."""

import json

import pytest

from eagle_swap.errors import DataError
from eagle_swap.evaluate import compare_amber, score_amber
from eagle_swap.evaluate.metrics.amber_objects import AmberVocabulary
from helpers.cli import run_json_command

RELATIONS = {"dog": [], "bird": [], "sky": [], "can": [], "light": [], "person": ["man"], "road": ["street"], "cat": []}
IMAGE_COUNT = 24


@pytest.fixture
def queries_path(tmp_path):
    """AMBER's layout. Each image has a caption, an existence question, and a state question with each label."""
    queries, annotations = [], []
    for query_type, text, truth in (
        ("generative", "Describe this image.", ["dog", "person"]),
        ("discriminative-hallucination", "Is there a bird in this image?", "no"),
        ("discriminative-attribute-state", "Is the dog brown in this image?", "yes"),
        ("discriminative-attribute-state", "Is the dog blue in this image?", "no"),
    ):
        for index in range(IMAGE_COUNT):
            queries.append({"id": len(queries) + 1, "image": f"s0-{index}.jpg", "query": text})
            annotations.append({"id": len(queries), "type": query_type, "truth": truth, "hallu": ["bird", "sky"]})
    (tmp_path / "query").mkdir()
    (tmp_path / "query" / "query_all.json").write_text(json.dumps(queries))
    (tmp_path / "annotations.json").write_text(json.dumps(annotations))
    (tmp_path / "relation.json").write_text(json.dumps(RELATIONS))
    (tmp_path / "safe_words.txt").write_text("light")
    return tmp_path / "query" / "query_all.json"


def write_responses(path, *responses):
    """Write one of `responses` for all images in each of the four groups of queries. None omits a group."""
    texts = [text for text in responses for _ in range(IMAGE_COUNT)]
    records = [{"id": index + 1, "response": text} for index, text in enumerate(texts) if text is not None]
    path.write_text(json.dumps(records[::-1]))
    return path


def test_score_amber_counts_safe_words_as_nouns_and_no_as_positive(queries_path, tmp_path):
    answers = write_responses(tmp_path / "a.json", "Two birds and a man under a light on a street.", "No", "No", "Yes")
    scores = score_amber(queries_path, answers)
    expected = {"chair": 50, "cover": 50, "hal": 100, "cog": 50, "accuracy": 100 / 3, "precision": 50, "f1": 50}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert (scores["amber_score"], scores["existence_f1"], scores["state_recall"]) == (50, 100, 0)


def test_score_amber_reports_exact_rule_beside_parsed_answers(queries_path, tmp_path):
    scores = score_amber(queries_path, write_responses(tmp_path / "a.json", None, "No.", "Yes", "Maybe"))
    assert (scores["accuracy"], scores["exact_accuracy"]) == pytest.approx((200 / 3, 100 / 3))
    assert (scores["doubtful"], scores["captions"]) == (2 * IMAGE_COUNT, 0) and "chair" not in scores


def test_score_amber_names_missing_id_of_answered_part(queries_path, tmp_path):
    with pytest.raises(DataError, match=f"no answer for question_id {3 * IMAGE_COUNT + 1}"):
        score_amber(queries_path, write_responses(tmp_path / "a.json", None, None, "Yes", None))


@pytest.mark.parametrize(
    ("before", "after", "expected_verdict"),
    [
        (("A dog and a bird.",), ("A dog and a man.",), "better"),
        (("A dog, a man and a bird.",), ("A dog.",), None),
        ((None, "Yes", "Yes", "Yes"), (None, "No", "No", "No"), None),
        ((None, "Yes"), (None, "No"), None),
        ((None, "Yes", "Yes", "No"), (None, "No", "Yes", "No"), "better"),
        ((None, "No.", "Yes.", "No."), (None, "No", "Yes", "No"), "no measurable change"),
        (("A dog and a man.", "No", "Yes", "No"), ("A dog, a man and a bird.", "No", "Yes", "No"), "worse"),
    ],
)
def test_compare_amber_rejects_gain_from_shorter_captions_or_bias(before, after, expected_verdict, queries_path):
    paths = [
        write_responses(queries_path.with_name(f"{index}.json"), *run) for index, run in enumerate((before, after))
    ]
    assert compare_amber(queries_path, *paths).verdict == expected_verdict


def test_score_caption_accepts_word_that_authors_script_finds_similar():
    outcome = AmberVocabulary(RELATIONS, ()).score_caption("A cat and a bird.", ["dog"], ["cat"])
    assert outcome == (["cat", "bird"], ["bird"], 1, 1)


def test_find_nouns_skips_modal_verb_and_compounds():
    text = "Dogs can be seen by a trash can under dog-shaped skies, with cans."
    assert AmberVocabulary(RELATIONS, ()).find_nouns(text) == ["dog", "can", "sky", "can"]


def test_score_amber_reads_published_files(formats_directory, tmp_path):
    directory = formats_directory / "amber"
    records = [
        {"id": item["id"], "response": ", ".join(item["truth"]) if "hallu" in item else "No"}
        for item in json.loads((directory / "annotations.json").read_text())
    ]
    (tmp_path / "answers.json").write_text(json.dumps(records))
    scores = score_amber(directory / "query_all.json", tmp_path / "answers.json")
    assert (scores["captions"], scores["questions"], scores["chair"], scores["existence_f1"]) == (1004, 14216, 0, 100)
    assert round(scores["accuracy"], 1) == 66.3


def test_eval_amber_saves_answers_that_score_the_same(get_model_directory, queries_path, coco_path, tmp_path):
    queries = json.loads(queries_path.read_text())[::IMAGE_COUNT]
    queries_path.write_text(json.dumps(queries))
    options = ["--images", coco_path.parent / "images", "--max-new-tokens", 2, "--out", tmp_path / "out"]
    result = run_json_command(
        "eval", "amber", "--model", get_model_directory("llava"), "--questions", queries_path, *options
    )
    answers_path = tmp_path / "out" / "before.jsonl"
    scores = run_json_command("score", "amber", "--questions", queries_path, "--answers", answers_path)
    assert result["before"].items() <= scores.items()
    prompts = [json.loads(line)["prompt"] for line in answers_path.read_text().splitlines()]
    assert prompts[0] == "Describe this image." and prompts[1].endswith("a single word or phrase.")
