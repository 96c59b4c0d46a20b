"""Builds POPE's adversarial questions from a dataset's own labels."""

from __future__ import annotations

import numpy as np

from ...data import ABSENT, AnnotatedImageDataset, NegativeClassSampler
from ...errors import DataError
from ...utils import add_indefinite_article
from .pope_io import PopeQuestion

DEFAULT_IMAGE_COUNT = 500
_MAX_PAIRS_PER_IMAGE = 3


def generate_questions(dataset: AnnotatedImageDataset, max_image_count: int) -> list[PopeQuestion]:
    """Pair each of an image's first 3 classes with the absent class that co-occurs with it in the most images.

    Half of the questions on every image have the label yes. The result does not depend on a random state.

    Args:
        dataset: Unless its labels are exhaustive, only a class that is verified as absent counts as absent.
        max_image_count: The maximum number of images, which are selected by their hashed names.

    Raises:
        DataError: If no image has both a present and an absent class.
    """
    all_indices = np.arange(len(dataset.files))
    counts = NegativeClassSampler(dataset, all_indices).cooccurrence_counts
    usable_indices = [
        index
        for index in all_indices.tolist()
        if len(dataset.present(index)) and len(_list_absent(dataset, index, counts))
    ]
    if not usable_indices:
        remedy = "annotate a second class" if dataset.is_exhaustive else "list each image's verified absent classes"
        raise DataError(
            f"{dataset.name} has no image with both a present and an absent class, so no balanced questions can be "
            f"built. In `data`, {remedy}, or pass `questions`."
        )
    questions: list[PopeQuestion] = []
    for image_index in dataset.select_by_hash(np.array(usable_indices), max_image_count).tolist():
        for label in _select_labels(dataset, image_index, counts):
            text = _format_question(dataset.classes[label])
            is_present = len(questions) % 2 == 0
            questions.append(PopeQuestion(len(questions) + 1, str(dataset.files[image_index]), text, is_present))
    return questions


def _list_absent(dataset: AnnotatedImageDataset, image_index: int, cooccurrence_counts: np.ndarray) -> np.ndarray:
    """Return the absent labels. A category that is never annotated may not have been looked for, so it is omitted."""
    is_absent = cooccurrence_counts.diagonal() > 0
    if not dataset.is_exhaustive:
        is_absent &= dataset.get_verified_labels(image_index) == ABSENT
    is_absent[dataset.present(image_index)] = False
    return np.flatnonzero(is_absent)


def _select_labels(dataset: AnnotatedImageDataset, image_index: int, cooccurrence_counts: np.ndarray) -> list[int]:
    """Return present and absent labels alternately. A tie goes to the more frequent class, and then by name."""
    present_labels = list(dict.fromkeys(dataset.labels[dataset.get_annotation_indices(image_index)].tolist()))
    absent_labels = _list_absent(dataset, image_index, cooccurrence_counts).tolist()
    labels = []
    for present_label in present_labels[: min(_MAX_PAIRS_PER_IMAGE, len(absent_labels))]:
        *_, absent_label = min(
            (
                -cooccurrence_counts[present_label, label],
                -cooccurrence_counts[label, label],
                dataset.classes[label],
                label,
            )
            for label in absent_labels
        )
        absent_labels.remove(absent_label)
        labels += [present_label, absent_label]
    return labels


def _format_question(class_name: str) -> str:
    return f"Is there {add_indefinite_article(class_name)} in the image?"
