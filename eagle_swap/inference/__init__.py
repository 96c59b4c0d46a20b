"""Generation and log-probabilities on a loaded host."""

from typing import TYPE_CHECKING

from ..utils.import_utils import create_lazy_exports

if TYPE_CHECKING:
    from .class_names import ClassNameScorer
    from .class_words import ClassWords, WordCandidates
    from .engine import InferenceConfig, InferenceEngine, RequestBatch
    from .outputs import GenerationOutput
    from .scoring import ResponseQuery, normalize_first_token_logits
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)
