"""Yes-or-no questions about present and absent objects, generated from a dataset's annotations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...adapters import SHORT_ANSWER_TEMPLATE, YES_NO_TEMPLATE
from ...data import AnnotatedImageDataset, NegativeClassSampler
from ...inference import GenerationOutput
from ..metrics.binary import score_binary_answers
from ..metrics.task_result import ReportExample, TaskResult
from .base import GenerationRequest, GenerationTask, MetricSpec, ValidationTask
from .registry import register_task

QUESTION_TEMPLATE = "Is there any {} in this photo?"
MAX_PRESENT_CLASS_COUNT = 5


class ObjectQuestion(NamedTuple):
    image_index: int
    class_name: str
    is_present: bool


@register_task("object-presence")
class ObjectPresenceTask(GenerationTask, ValidationTask):
    """For each image, up to 5 present classes and then as many absent ones, sampled with the image index as the seed.

    Args:
        dataset: The images and their labels.
        image_indices: The images to ask about.
        instructs_yes_no: Whether `YES_NO_TEMPLATE` replaces `SHORT_ANSWER_TEMPLATE`, with which a small host often
            answers with an object's name. A host with a template of its own keeps it.

    Attributes:
        questions: One entry for each of `requests`.
        request_indices: For each image index, the indices of its requests.
    """

    max_new_tokens = 4
    subject = "the host's answers"
    selection_metrics = (MetricSpec("accuracy"), MetricSpec("auc"))

    def __init__(
        self, dataset: AnnotatedImageDataset, image_indices: np.ndarray, *, instructs_yes_no: bool = True
    ) -> None:
        super().__init__(dataset, image_indices)
        self.instructs_yes_no = instructs_yes_no
        negative_sampler = NegativeClassSampler(dataset, dataset.with_masks())
        self.questions: list[ObjectQuestion] = []
        self.request_indices: dict[int, range] = {}
        for image_index in image_indices.tolist():
            start = len(self.questions)
            self.questions += self._sample_questions(image_index, negative_sampler)
            self.request_indices[image_index] = range(start, len(self.questions))
        self.requests = [
            GenerationRequest(
                request_id,
                str(dataset.files[question.image_index]),
                QUESTION_TEMPLATE.format(question.class_name),
                dataset.get_image_path(question.image_index),
            )
            for request_id, question in enumerate(self.questions)
        ]

    def get_prompt_template(self, short_answer_template: str) -> str:
        is_replaced = self.instructs_yes_no and short_answer_template == SHORT_ANSWER_TEMPLATE
        return YES_NO_TEMPLATE if is_replaced else short_answer_template

    def process_results(self, answers: Sequence[GenerationOutput]) -> TaskResult:
        def get_example(index: int) -> ReportExample:
            request, question = self.requests[index], self.questions[index]
            label = "yes" if question.is_present else "no"
            return ReportExample([request.image_path], request.prompt, label, answers[index].text, question.class_name)

        return replace(self.score_rows(self.build_rows(answers)), get_example=get_example)

    def build_rows(self, answers: Sequence[GenerationOutput]) -> list[list[Any]]:
        """Return `[image index, label, text, margin]` for each answer, as a training checkpoint stores it."""
        return [
            [question.image_index, question.is_present, answer.text, answer.margin]
            for question, answer in zip(self.questions, answers)
        ]

    def score_rows(self, rows: Sequence[Any]) -> TaskResult:
        image_indices, labels, texts, margins = zip(*rows)
        answers = list(map(GenerationOutput, texts, margins))
        return score_binary_answers(self.dataset.compute_group_ids(image_indices), labels, answers)

    def _sample_questions(self, image_index: int, negative_sampler: NegativeClassSampler) -> list[ObjectQuestion]:
        rng = np.random.default_rng(image_index)
        present_labels = rng.permutation(self.dataset.present(image_index))[:MAX_PRESENT_CLASS_COUNT]
        absent_labels = negative_sampler.sample_negatives(image_index, len(present_labels), rng)
        return [
            ObjectQuestion(image_index, self.dataset.classes[label], label in present_labels)
            for label in (*present_labels, *absent_labels)
        ]
