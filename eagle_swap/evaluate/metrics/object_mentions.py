"""Finds class names in text, by CHAIR's list of synonyms or by the built-in one, with CHAIR's special cases."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ...errors import DataError
from ...utils import PathLike, build_singular_table, find_synonyms, format_truncated_list, read_text

# As with NLTK, which CHAIR tokenizes with, "man-made" and "cat/dog" are one token, and punctuation ends a phrase.
_TOKEN = re.compile(r"[^\W_]+(?:[-/][^\W_]+)*|[,.;:!?\n]")
_QUALIFIER = re.compile(r"\([^()]*\)")
_HYPHENS = str.maketrans("\u2010\u2011", "--")
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
# Each phrase has the class of its head word. An empty head word means no class.
_HEAD_WORDS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    "passenger jet": "jet",
    "passenger train": "train",
    "toilet seat": "toilet",
    "train track": "",
}


class PhraseMatcher:
    """Maps the phrases of a text, in the singular or the plural, to class names.

    Args:
        class_by_phrase: The class of each normalized phrase, or None for a phrase that is ignored.
    """

    def __init__(self, class_by_phrase: Mapping[str, str | None]) -> None:
        self._class_by_phrase = dict(class_by_phrase)
        for phrase, head_word in _HEAD_WORDS.items():
            self._class_by_phrase.setdefault(phrase, self._class_by_phrase.get(head_word))
        self._phrase_by_form = build_singular_table(self._class_by_phrase)
        self._first_tokens = {form.partition(" ")[0] for form in self._phrase_by_form}
        self._max_phrase_length = max(phrase.count(" ") + 1 for phrase in self._class_by_phrase)

    def find_mentions(self, text: str) -> list[str]:
        """Return the class of each mention, with repeats. The longest phrase matches, so "hot dog" is not "dog"."""
        tokens = _tokenize_text(text)
        phrases = []
        match_end = 0
        for index, token in enumerate(tokens):
            if index < match_end or token not in self._first_tokens:
                continue
            forms = (" ".join(tokens[index : index + length]) for length in range(self._max_phrase_length, 0, -1))
            if phrase := next((self._phrase_by_form[form] for form in forms if form in self._phrase_by_form), None):
                phrases.append(phrase)
                match_end = index + phrase.count(" ") + 1
        class_names = (
            self._class_by_phrase[phrase] for phrase in phrases if phrase != "seat" or "toilet" not in tokens
        )
        return [class_name for class_name in class_names if class_name]


class SynonymMatcher(PhraseMatcher):
    """Finds classes by CHAIR's list of synonyms.

    Args:
        synonyms_path: A file with one line per class: its name, then its synonyms.
        class_names: The classes to find. Synonyms of other classes are ignored, since the dataset does not label them.

    Raises:
        DataError: If the file has no line for one of `class_names`.
    """

    def __init__(self, synonyms_path: PathLike, class_names: Sequence[str]) -> None:
        super().__init__(_read_synonyms(synonyms_path, class_names))


class ClassNameMatcher(PhraseMatcher):
    """Finds `class_names` and their unambiguous built-in synonyms, and reports the `get_plain_name` of the class."""

    def __init__(self, class_names: Sequence[str]) -> None:
        plain_names = list(dict.fromkeys(map(get_plain_name, class_names)))
        class_by_phrase = {
            _normalize_phrase(synonym): plain_names[indices[0]]
            for synonym, indices in find_synonyms(plain_names).items()
            if len(indices) == 1
        }
        for class_name in class_names:
            if plain_name := get_plain_name(class_name):
                spellings = (_normalize_phrase(_QUALIFIER.sub(" ", class_name)), plain_name.replace(" ", "-"))
                class_by_phrase.update(dict.fromkeys((plain_name, *spellings), plain_name))
        super().__init__(class_by_phrase)


def get_plain_name(class_name: str) -> str:
    """Return the lower-case words of `class_name` without a qualifier, so that `bat (animal)` gives `bat`."""
    return _normalize_phrase(_QUALIFIER.sub(" ", class_name)).replace("-", " ")


def _read_synonyms(path: PathLike, class_names: Sequence[str]) -> dict[str, str | None]:
    """Map each phrase in the file to its class, or to None if that is not in `class_names`."""
    class_by_key = {_normalize_phrase(name).replace("-", " "): name for name in class_names}
    class_by_phrase: dict[str, str | None] = {}
    for line in read_text(path).splitlines():
        if phrases := [phrase for cell in re.split(r"[,;\t]", line) if (phrase := _normalize_phrase(cell))]:
            class_by_phrase.update(dict.fromkeys(phrases, class_by_key.get(phrases[0].replace("-", " "))))
    if missing_names := [name for name in class_names if name not in class_by_phrase.values()]:
        raise DataError(
            f"{path} has no line that begins with the class {format_truncated_list(missing_names)}. "
            "Add one line per class to the `--synonyms` file."
        )
    return class_by_phrase


def _tokenize_text(text: str) -> list[str]:
    return _TOKEN.findall(text.lower().translate(_HYPHENS))


def _normalize_phrase(text: str) -> str:
    return " ".join(token for token in _tokenize_text(text) if token[0].isalnum())
