import numpy as np
import pytest

from eagle_swap.data import open_masks
from eagle_swap.evaluate import ObjectCaptionsTask, compare_paired
from eagle_swap.inference import GenerationOutput
from helpers.datasets import write_blank_images, write_coco_records

DETAILS = "It is a bright day, and the light comes from a tall window at the left side of the quiet room."


def score_caption(directory, text, categories, image_fields=None):
    """Score one caption of an image that has only the first category. Another image has the other categories."""
    write_blank_images(directory, "a.png", "b.png")
    images = [image_fields or {}, {"file_name": "b.png"}]
    annotations = [{"image_id": min(label, 1), "category_id": label} for label in range(len(categories))]
    dataset = open_masks(write_coco_records(directory, images, annotations, categories))
    return ObjectCaptionsTask(dataset, np.arange(1)).score_answers([GenerationOutput(text)]).compute_scores()


def compare_captions(coco_path, edit_caption):
    """Compare captions that name the present classes with the result of `edit_caption(index, names)`."""
    task = ObjectCaptionsTask(open_masks(coco_path), np.arange(30))
    names = [" and a ".join(sorted(present)) for present in task.present_names]
    before = [GenerationOutput(f"A {text}. {DETAILS}") for text in names]
    after = [GenerationOutput(edit_caption(index, text)) for index, text in enumerate(names)]
    task = task.with_baseline(before)
    return compare_paired(task.score_answers(before), task.score_answers(after))


def test_object_captions_finds_plurals_and_the_longest_name(tmp_path):
    categories = ["person", "dog", "hot_dog", "bus", "T-shirt"]
    scores = score_caption(tmp_path, "Two people in t shirts eat hot dogs near buses.", categories)
    assert (scores["chair_i"], scores["recall"]) == (75, 100)


def test_object_captions_counts_unambiguous_synonyms(tmp_path):
    scores = score_caption(tmp_path, "Women on a sofa, near a bike.", ["person", "couch", "bicycle", "motorcycle"])
    assert (scores["chair_i"], scores["recall"]) == (50, 100)


def test_object_captions_counts_only_verified_absent_classes_when_labels_are_not_exhaustive(tmp_path):
    scores = score_caption(tmp_path, "A cat, a dog and a bus.", ["cat", "dog", "bus"], {"neg_category_ids": [1]})
    assert scores["chair_i"] == 50


def test_object_captions_accepts_a_homonym_of_a_present_class(tmp_path):
    scores = score_caption(tmp_path, "A bat.", ["bat_(animal)", "bat_(sports)"])
    assert (scores["chair_i"], scores["recall"]) == (0, 100)


@pytest.mark.parametrize(
    ("edit_caption", "expected"),
    [
        (lambda index, names: f"A {names}. {DETAILS.replace('tall', 'wide')}", set()),
        (lambda index, names: f"A {names}. {DETAILS.replace('quiet ', '')}", set()),
        (lambda index, names: f"A {names}.", {"length"}),
        (lambda index, names: "", {"recall", "readable", "length"}),
        (lambda index, names: f"A {names}. {DETAILS}" + " It is a room." * 4, {"repetition"}),
        (lambda index, names: f"A {names}." + " It is a room." * 20, {"repetition", "readable"}),
        (lambda index, names: f"A {names.rpartition(' and ')[0]} and a thing. {DETAILS}", {"recall"}),
        (lambda index, names: f"A cat, dog, bus, cup, {names}. {DETAILS}", {"chair_i"}),
    ],
    ids=["reworded", "one word less", "short", "empty", "late loop", "loop", "fewer objects", "wrong objects"],
)
def test_object_captions_reports_each_kind_of_harm(coco_path, edit_caption, expected):
    assert set(compare_captions(coco_path, edit_caption).harmed_metrics) == expected
