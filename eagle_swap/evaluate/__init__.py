"""Evaluation of hosts and towers: tasks, evaluators, metrics and reports."""

from typing import TYPE_CHECKING

from ..utils.import_utils import create_lazy_exports

if TYPE_CHECKING:
    from .candidate_models import CandidateModels
    from .candidates import BASELINE_KEY, open_candidates
    from .embedding_api import (
        evaluate_false_positives,
        evaluate_linear_probe,
        evaluate_masks,
        evaluate_mmvp_vlm,
        evaluate_zero_shot,
    )
    from .embedding_run import run_embedding_task, run_on_towers
    from .evaluator import Evaluator
    from .generation_api import (
        evaluate_amber,
        evaluate_chair,
        evaluate_merlim,
        evaluate_mmvp,
        evaluate_pope,
        evaluate_vqa,
    )
    from .generation_run import check_task_images, run_generation_task, run_on_host
    from .host_evaluator import GenerationOptions, HostEvaluator
    from .loaded_base import wrap_base_model
    from .loading import check_host, load_candidate_models, load_host_evaluator
    from .log_comparison import compare_logs
    from .metrics.binary import parse_pope_answer, score_binary_answers
    from .metrics.task_result import Scores, TaskResult
    from .metrics.verdict import BETTER, MIN_IMAGE_COUNT, NO_MEASURABLE_CHANGE, WORSE
    from .precision import get_base_reference_dtype, round_to_host_dtype, select_precision
    from .reporting.evaluation import Evaluation, compare_paired, render_html
    from .reporting.overall_verdict import decide_overall_verdict, describe_score_changes
    from .reporting.suite_report import HostReport, SuiteReport
    from .reporting.table_api import ResultTable, build_table
    from .single_prompt import side_by_side
    from .suite import (
        Criterion,
        SuiteResult,
        evaluate_suite,
        find_failed_criteria,
    )
    from .suite_api import run_suite
    from .tasks.amber import compare_amber, score_amber
    from .tasks.answer_agreement import AnswerAgreementTask
    from .tasks.base import (
        EmbeddingTask,
        GenerationRequest,
        GenerationTask,
        ImageSubset,
        MetricSpec,
        RelativeGenerationTask,
        TowerOutput,
        ValidationTask,
    )
    from .tasks.builders import build_task
    from .tasks.chair import compare_chair, score_chair
    from .tasks.mask_accuracy import score_mask_predictions
    from .tasks.merlim import compare_merlim, score_merlim
    from .tasks.mmvp import compare_mmvp, score_mmvp
    from .tasks.object_captions import ObjectCaptionsTask
    from .tasks.object_presence import ObjectPresenceTask
    from .tasks.pope import compare_pope, score_pope
    from .tasks.pope_io import read_answers, read_questions
    from .tasks.registry import get_task_class, register_task
    from .tasks.vqa import compare_vqa, score_vqa
    from .tower_evaluator import BatchMetricFn, TowerEvaluator, TowerSource
    from .view import detect_runner_tiling
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "Evaluation",
    "build_table",
    "compare_amber",
    "compare_chair",
    "compare_logs",
    "compare_merlim",
    "compare_mmvp",
    "compare_pope",
    "compare_vqa",
    "evaluate_amber",
    "evaluate_chair",
    "evaluate_false_positives",
    "evaluate_linear_probe",
    "evaluate_masks",
    "evaluate_merlim",
    "evaluate_mmvp",
    "evaluate_mmvp_vlm",
    "evaluate_pope",
    "evaluate_vqa",
    "evaluate_zero_shot",
    "run_suite",
    "score_amber",
    "score_chair",
    "score_merlim",
    "score_mmvp",
    "score_pope",
    "score_vqa",
    "side_by_side",
]
