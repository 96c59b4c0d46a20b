"""Finds the tokens with which a host starts or continues the name of a class in free text."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..utils import find_synonyms, pluralize_name
from .class_names import QUESTION, tokenize_in_context
from .engine import InferenceEngine

TokenIds = tuple[int, ...]
# Unlike "a", the article "the" may precede a plural or a vowel.
RESPONSE_PREFIX = " In the photo we see the"
_SCORING_BATCH_SIZE = 64


class Word(NamedTuple):
    """One tokenized spelling, which may be of several words.

    Attributes:
        token_ids: The tokens after a space.
        class_indices: The classes that have this spelling. Homonyms, such as "bat (animal)", share one.
        is_head_noun: Whether it is only the last word of a name, and so may also refer to other objects.
    """

    token_ids: TokenIds
    class_indices: tuple[int, ...]
    is_head_noun: bool = False


class WordCandidates(NamedTuple):
    """The tokens that would start or continue a word along one response. All arrays have shape `(candidate_count,)`.

    Attributes:
        positions: The number of response tokens before the candidate.
        token_ids: The candidate token. It may be listed for several words at one position.
        word_indices: The index in `ClassWords.words`.
        completion_probs: The probability that the word is completed if the token is generated. They sum to at most 1
            for one token at one position.
        is_word_start: Whether the token is the first of the word.
        is_named: Whether the response has already named a class of the word.
    """

    positions: np.ndarray
    token_ids: np.ndarray
    word_indices: np.ndarray
    completion_probs: np.ndarray
    is_word_start: np.ndarray
    is_named: np.ndarray


class _Transitions(NamedTuple):
    """The fields of `WordCandidates` that depend only on the tokens of a word so far."""

    token_ids: np.ndarray
    word_indices: np.ndarray
    completion_probs: np.ndarray


class ClassWords:
    """Matches the spellings of class names against the tokens of a response.

    A token such as " hot" or " sk" starts a class name only some of the time. It therefore counts for each of its
    words with the probability that the host completes that word.

    Args:
        words: The spellings, with distinct token ids.
        prefix_log_probs: The log-probability of every non-empty prefix of each word of several tokens.
    """

    def __init__(self, words: Sequence[Word], prefix_log_probs: Mapping[TokenIds, float]) -> None:
        self.words = list(words)
        self._word_indices_by_ids = {word.token_ids: index for index, word in enumerate(words)}
        self._max_length = max((len(word.token_ids) for word in words), default=0)
        self._word_indices_by_class: dict[int, list[int]] = defaultdict(list)
        entries_by_prefix: dict[TokenIds, list[tuple[int, int, float]]] = {(): []}
        for word_index, (token_ids, class_indices, _) in enumerate(words):
            for class_index in class_indices:
                self._word_indices_by_class[class_index].append(word_index)
            for length, token_id in enumerate(token_ids, 1):
                is_last = length == len(token_ids)
                log_prob = 0 if is_last else prefix_log_probs[token_ids] - prefix_log_probs[token_ids[:length]]
                entries = entries_by_prefix.setdefault(token_ids[: length - 1], [])
                entries.append((token_id, word_index, math.exp(log_prob)))
        self._transitions = {prefix: _build_transitions(entries) for prefix, entries in entries_by_prefix.items()}

    @classmethod
    @torch.no_grad()
    def from_host(
        cls, engine: InferenceEngine, class_names: Sequence[str], *, with_synonyms: bool = False
    ) -> ClassWords:
        """Tokenize the spellings of `build_words`, and score their prefixes with the host, on a gray image."""
        runner = engine.runner
        words = build_words(runner.tokenizer, class_names, with_synonyms=with_synonyms)
        long_ids = [word.token_ids for word in words if len(word.token_ids) > 1]
        prefixes = sorted({token_ids[:length] for token_ids in long_ids for length in range(1, len(token_ids) + 1)})
        context_ids = tokenize_in_context(runner.tokenizer, "Answer:", RESPONSE_PREFIX)
        encoded = runner.encode_images([runner.preprocess_image(Image.new("RGB", (64, 64), "gray"), split_tiles=False)])
        log_probs: list[float] = []
        for start in range(0, len(prefixes), _SCORING_BATCH_SIZE):
            batch = [torch.tensor(prefix) for prefix in prefixes[start : start + _SCORING_BATCH_SIZE]]
            log_probs += engine.compute_log_probs(encoded, [QUESTION], [batch], response_prefix_ids=context_ids)[
                0
            ].tolist()
        return cls(words, dict(zip(prefixes, log_probs)))

    def find_candidates(self, response: Sequence[int]) -> WordCandidates:
        """Return the candidates before each token of `response`, and after its last.

        The longest match takes precedence: after " hot", the token " dog" belongs only to "hot dog".
        """
        is_named = np.zeros(len(self.words), dtype=bool)
        parts = []
        for position in range(len(response) + 1):
            start_indices = range(max(0, position - self._max_length), position + 1)
            suffixes = [tuple(response[start:position]) for start in start_indices]
            if completed_ids := next((suffix for suffix in suffixes if suffix in self._word_indices_by_ids), None):
                for class_index in self.words[self._word_indices_by_ids[completed_ids]].class_indices:
                    is_named[self._word_indices_by_class[class_index]] = True
            matched_ids = np.empty(0, dtype=np.int64)
            for suffix in filter(self._transitions.__contains__, suffixes):
                transitions = self._transitions[suffix]
                is_unmatched = ~np.isin(transitions.token_ids, matched_ids)
                token_ids, word_indices, probs = (array[is_unmatched] for array in transitions)
                positions, is_start = np.full(len(token_ids), position), np.full(len(token_ids), not suffix)
                parts.append((positions, token_ids, word_indices, probs, is_start, is_named[word_indices]))
                matched_ids = np.append(matched_ids, token_ids)
        return WordCandidates(*map(np.concatenate, zip(*parts)))


def build_words(tokenizer: Any, class_names: Sequence[str], *, with_synonyms: bool = False) -> list[Word]:
    """Return the spellings of each name, and of its last word if that is not the last word of another class.

    A qualifier in parentheses is dropped. A spelling is omitted if it has an unknown token, or if it only appends
    tokens to another spelling of its class, as a plural often does. With `with_synonyms`, the results of
    `find_synonyms` count as names.
    """
    names = [" ".join(re.sub(r"\(.*?\)", " ", name).split()) or name for name in class_names]
    class_indices_by_ids: dict[TokenIds, list[int]] = defaultdict(list)
    head_indices_by_ids: dict[TokenIds, list[int]] = defaultdict(list)
    for class_index, name in enumerate(names):
        for token_ids in _tokenize_spellings(tokenizer, name):
            class_indices_by_ids[token_ids].append(class_index)
        for token_ids in _tokenize_spellings(tokenizer, name.rpartition(" ")[2]):
            head_indices_by_ids[token_ids].append(class_index)
    for synonym, class_indices in (find_synonyms(names) if with_synonyms else {}).items():
        for token_ids in _tokenize_spellings(tokenizer, synonym):
            class_indices_by_ids.setdefault(token_ids, class_indices)
    words = [Word(token_ids, tuple(indices)) for token_ids, indices in class_indices_by_ids.items()]
    return words + [
        Word(token_ids, tuple(indices), is_head_noun=True)
        for token_ids, indices in head_indices_by_ids.items()
        if len(indices) == 1 and token_ids not in class_indices_by_ids
    ]


def _tokenize_spellings(tokenizer: Any, name: str) -> list[TokenIds]:
    singular = name.lower()
    spellings = {name}
    for form in (singular, pluralize_name(singular)):
        spellings |= {form, form.capitalize(), form.title()}
    if len(name) <= 2:  # an abbreviation, such as "tv"
        spellings |= {name.upper(), f"{name.upper()}s"}
    encodings = {tuple(tokenize_in_context(tokenizer, RESPONSE_PREFIX, f" {text}").tolist()) for text in spellings}
    encodings = {token_ids for token_ids in encodings if token_ids and tokenizer.unk_token_id not in token_ids}
    return sorted(ids for ids in encodings if not any(ids[:length] in encodings for length in range(1, len(ids))))


def _build_transitions(entries: Sequence[tuple[int, int, float]]) -> _Transitions:
    token_ids, word_indices = (np.array([entry[column] for entry in entries], dtype=np.int64) for column in (0, 1))
    probs = np.array([entry[2] for entry in entries], dtype=np.float64)
    # The sum exceeds 1 where one word is a prefix of another, as with "baseball" and "baseball bat".
    token_totals = np.bincount(token_ids, probs)[token_ids]
    return _Transitions(token_ids, word_indices, (probs / token_totals.clip(min=1)).astype(np.float32))
