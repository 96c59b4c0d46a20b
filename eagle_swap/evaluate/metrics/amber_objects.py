"""Scores the objects in a caption by AMBER's rule, without its part-of-speech tagger and word vectors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...utils import build_singular_table

# As with NLTK, "snow-covered" is one token.
_TOKEN = re.compile(r"[^\W_]+(?:[-/][^\W_]+)*|[^\w\s]")
# The pairs of AMBER's vocabulary whose similarity in spaCy's en_core_web_lg 3.8.0 is above its threshold of 0.8.
_SIMILAR_PAIRS = """
    bathtub/tub bicycle/bike blueberry/strawberry boy/girl bracelet/earrings bracelet/necklace broccoli/cabbage
    cash/money cat/dog couch/sofa earrings/necklace football/soccer fridge/refrigerator laptop/notebook
    motorbike/motorcycle
"""
_SIMILAR_WORDS = {frozenset(pair.split("/")) for pair in _SIMILAR_PAIRS.split()}
# The vocabulary has "hot" and "leave". The authors' script finds neither, and reads "leaves" as "leaf".
_IGNORED_TOKENS = {"hot", "leave", "leaves"}
# These are more often verbs, so they count as nouns only after one of the modifiers.
_AMBIGUOUS_TOKENS = {"can", "watch", "watches"}
_NOUN_MODIFIERS = {"a", "the", "his", "her", "trash", "garbage", "soda", "beer", "tin", "watering", "spray", "wrist"}


class CaptionOutcome(NamedTuple):
    """AMBER's counts for one caption.

    Attributes:
        nouns: The nouns that are in the vocabulary, with repeats.
        false_nouns: Those of `nouns` that name no present object.
        covered_count: The number of present objects that are named.
        cognition_count: The number of the annotated likely hallucinations that are named.
    """

    nouns: list[str]
    false_nouns: list[str]
    covered_count: int
    cognition_count: int


class AmberVocabulary:
    """The nouns that AMBER scores.

    Args:
        relations: The content of `relation.json`: the other words that may name each object.
        safe_words: Words that count as nouns, but never as false ones.
    """

    def __init__(self, relations: Mapping[str, Sequence[str]], safe_words: Collection[str]) -> None:
        self.relations = relations
        self.safe_words = set(safe_words)
        words = [*relations, *(word for related_words in relations.values() for word in related_words)]
        word_by_spelling = {word.lower(): word for word in words}
        self._word_by_form = {
            form: word_by_spelling[singular]
            for form, singular in build_singular_table(word_by_spelling).items()
            if form not in _IGNORED_TOKENS
        }

    def find_nouns(self, text: str) -> list[str]:
        """Return the vocabulary's word for each of its nouns in `text`."""
        tokens = _TOKEN.findall(text.lower())
        return [
            self._word_by_form[token]
            for previous_token, token in zip(["", *tokens], tokens)
            if token in self._word_by_form and (token not in _AMBIGUOUS_TOKENS or previous_token in _NOUN_MODIFIERS)
        ]

    def score_caption(self, text: str, present_objects: Sequence[str], likely_objects: Sequence[str]) -> CaptionOutcome:
        """Score `text` against an annotation's `truth`, `present_objects`, and its `hallu`, `likely_objects`."""
        nouns = self.find_nouns(text)
        present_names, likely_names = self._list_names(present_objects), self._list_names(likely_objects)
        false_nouns = []
        covered_indices, cognition_indices = set(), set()
        for noun in nouns:
            if noun in self.safe_words:
                continue
            index = _find_object(noun, present_names, allow_similar=False)
            if index is None:
                cognition_indices.add(_find_object(noun, likely_names, allow_similar=False))
                cognition_indices.add(_find_object(noun, likely_names, allow_similar=True))
                index = _find_object(noun, present_names, allow_similar=True)
            if index is None:
                false_nouns.append(noun)
            covered_indices.add(index)
        return CaptionOutcome(nouns, false_nouns, len(covered_indices - {None}), len(cognition_indices - {None}))

    def _list_names(self, objects: Sequence[str]) -> list[tuple[str, int]]:
        """Return each word with its object's index. As in the authors' script, related words take precedence."""
        related_names = [(word, index) for index, name in enumerate(objects) for word in self.relations[name]]
        return related_names + [(name, index) for index, name in enumerate(objects)]


def _find_object(noun: str, names: Sequence[tuple[str, int]], *, allow_similar: bool) -> int | None:
    for word, index in names:
        if word == noun or (allow_similar and frozenset((word, noun)) in _SIMILAR_WORDS):
            return index
    return None
