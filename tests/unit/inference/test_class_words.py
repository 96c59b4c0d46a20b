import math

import pytest
from PIL import Image

from eagle_swap.inference import ClassWords, InferenceEngine
from eagle_swap.inference.class_names import QUESTION
from eagle_swap.inference.class_words import RESPONSE_PREFIX, Word, build_words
from eagle_swap.utils import pluralize_name
from helpers.hosts import compute_reference_logits
from helpers.runners import load_fp32_runner
from helpers.tiny_models import build_tokenizer

HOT, DOG, BASEBALL, BAT, GLOVE, OTHER = range(6)
WORDS = [Word((DOG,), (0,)), Word((HOT, DOG), (1,)), Word((BASEBALL, BAT), (2,)), Word((BASEBALL, GLOVE), (3,))]
PREFIX_PROBS = {(HOT,): 0.1, (HOT, DOG): 0.02, (BASEBALL,): 0.1, (BASEBALL, BAT): 0.03, (BASEBALL, GLOVE): 0.01}


def build_class_words(words=WORDS):
    return ClassWords(words, {ids: math.log(prob) for ids, prob in PREFIX_PROBS.items()})


def find_last_candidates(response, words=WORDS):
    """Return the token, completion probability and `is_named` of each word index after `response`."""
    class_words = build_class_words(words)
    return {
        word_index: (token_id, round(float(prob), 3), is_named)
        for position, token_id, word_index, prob, _, is_named in zip(*class_words.find_candidates(response))
        if position == len(response)
    }


def test_find_candidates_weights_a_first_token_by_the_completion_probability():
    expected = {0: (DOG, 1, False), 1: (HOT, 0.2, False), 2: (BASEBALL, 0.3, False), 3: (BASEBALL, 0.1, False)}
    assert find_last_candidates([]) == find_last_candidates([HOT, OTHER]) == expected


def test_find_candidates_prefers_the_longest_match():
    candidates = build_class_words().find_candidates([OTHER, HOT])
    is_selected = (candidates.positions == 2) & (candidates.token_ids == DOG)
    assert [array[is_selected].tolist() for array in candidates[2:5]] == [[1], [1.0], [False]]


@pytest.mark.parametrize(
    ("response", "expected"), [([HOT, DOG, OTHER], [1]), ([DOG], [0]), ([BASEBALL, OTHER, BAT], []), ([HOT], [])]
)
def test_find_candidates_marks_only_completed_words_as_named(response, expected):
    assert [index for index, (*_, is_named) in find_last_candidates(response).items() if is_named] == expected


def test_find_candidates_normalizes_a_token_that_is_also_a_complete_word():
    candidates = find_last_candidates([], [*WORDS, Word((BASEBALL,), (4,))])
    assert [candidates[index][1] for index in (2, 3, 4)] == pytest.approx([0.3 / 1.4, 0.1 / 1.4, 1 / 1.4], abs=1e-3)


def test_find_candidates_returns_nothing_without_words():
    assert find_last_candidates([DOG], []) == {}


def test_build_words_keeps_only_unambiguous_head_nouns():
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["cats"])
    names = ["Cat", "teddy bear", "bear", "traffic light", "bus thing", "dog thing", "cup (a)", "cup (b)", "zebra"]
    actual = {tokenizer.decode(word.token_ids): word[1:] for word in build_words(tokenizer, names)}
    assert actual == {
        "cat": ((0,), False),
        "cats": ((0,), False),
        "teddy bear": ((1,), False),
        "bear": ((2,), False),
        "traffic light": ((3,), False),
        "light": ((3,), True),
        "bus thing": ((4,), False),
        "dog thing": ((5,), False),
        "cup": ((6, 7), False),
    }


def test_build_words_counts_a_synonym_as_a_name_only_if_requested():
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["dining", "table", "kitten"])
    plain_words, all_words = (
        {tokenizer.decode(word.token_ids): word[1:] for word in words}
        for words in (build_words(tokenizer, ["cat", "dining table"], with_synonyms=flag) for flag in (False, True))
    )
    assert plain_words == {"cat": ((0,), False), "dining table": ((1,), False), "table": ((1,), True)}
    assert all_words == {**plain_words, "kitten": ((0,), False), "table": ((1,), False)}


def test_pluralize_name_follows_english_rules():
    names = "cat,bus,wine glass,knife,shelf,giraffe,person,computer mouse,skis,strawberry,toy,couch,tomato,piano"
    expected = "cats,buses,wine glasses,knives,shelves,giraffes,people,computer mice,skis,strawberries,toys,couches"
    assert [pluralize_name(name) for name in names.split(",")] == [*expected.split(","), "tomatoes", "pianos"]


def test_from_host_takes_the_completion_probability_from_the_host(get_model_directory):
    runner = load_fp32_runner(get_model_directory("llava"))
    candidates = ClassWords.from_host(InferenceEngine(runner), ["teddy bear"]).find_candidates([])
    *context_ids, teddy_id, bear_id = runner.tokenizer.encode(f"{RESPONSE_PREFIX} teddy bear", add_special_tokens=False)
    logits = compute_reference_logits(runner, Image.new("RGB", (64, 64), "gray"), QUESTION, [*context_ids, teddy_id])
    expected = {teddy_id: logits[-1].softmax(dim=0)[bear_id].item(), bear_id: 1}
    assert dict(zip(candidates.token_ids, candidates.completion_probs)) == pytest.approx(expected, rel=1e-3)
