import json

import numpy as np

from eagle_swap.adapters import SHORT_ANSWER_TEMPLATE
from eagle_swap.data import open_masks
from eagle_swap.evaluate import ObjectPresenceTask
from eagle_swap.inference import GenerationOutput


def test_questions_are_balanced_and_do_not_depend_on_the_other_images(coco_path):
    dataset = open_masks(coco_path)
    task = ObjectPresenceTask(dataset, np.array([7, 3]))
    questions = [task.questions[index] for index in task.request_indices[3]]
    assert questions == ObjectPresenceTask(dataset, np.array([3])).questions
    present_names = {dataset.classes[label] for label in dataset.present(3)}
    expected_labels = [True] * len(present_names) + [False] * len(present_names)
    assert [question.is_present for question in questions] == expected_labels
    assert [question.class_name in present_names for question in questions] == expected_labels
    assert task.requests[0].prompt == f"Is there any {task.questions[0].class_name} in this photo?"


def test_score_rows_matches_process_results_after_a_json_round_trip(coco_path):
    task = ObjectPresenceTask(open_masks(coco_path), np.arange(4))
    answers = [GenerationOutput("Yes", float(question.is_present)) for question in task.questions]
    rows = json.loads(json.dumps(task.build_rows(answers)))
    assert rows[0] == [0, True, "Yes", 1.0]
    scores = task.score_rows(rows).compute_scores()
    assert scores == task.process_results(answers).compute_scores()
    assert (scores["accuracy"], scores["auc"]) == (50, 100)


def test_get_prompt_template_asks_for_yes_or_no_unless_the_host_has_its_own_template(coco_path):
    task = ObjectPresenceTask(open_masks(coco_path), np.arange(1))
    assert task.get_prompt_template(SHORT_ANSWER_TEMPLATE) == "{question}\nAnswer yes or no."
    assert task.get_prompt_template("answer en {question}") == "answer en {question}"
