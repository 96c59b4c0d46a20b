"""Log-probabilities, against teacher-forced forward passes of the transformers models."""

import pytest
import torch

from eagle_swap.adapters import create_runner
from eagle_swap.adapters.llava import LlavaRunner
from eagle_swap.inference import ClassNameScorer, InferenceEngine, ResponseQuery
from eagle_swap.inference.class_names import QUESTION, RESPONSE_PREFIX
from helpers.hosts import PROMPTABLE_HOSTS
from helpers.runners import create_fractal_image

IMAGES = [create_fractal_image(size, index) for index, size in enumerate([(50, 50), (90, 30)])]
PROMPTS = ["What is here?", "Is there a teddy bear in the image?"]
# Continuations of mixed lengths on the first image, and only single tokens on the second.
CONTINUATIONS = [[[30, 31, 32], [7], [40, 8]], [[9], [10]]]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


class UnpackedLlavaRunner(LlavaRunner):
    """Takes the code path of decoder-only language models that accept no 4D mask, such as OPT."""

    supports_prefix_packing = False


@pytest.fixture(scope="module", params=[*PROMPTABLE_HOSTS, "llava-unpacked"])
def runner(request):
    if request.param == "llava-unpacked":
        return UnpackedLlavaRunner(*PROMPTABLE_HOSTS["llava"]())
    return create_runner(*PROMPTABLE_HOSTS[request.param]())


def encode_images(runner, split_tiles=True):
    return runner.encode_images([runner.preprocess_image(image, split_tiles=split_tiles) for image in IMAGES])


def prepare_reference_inputs(runner, image, prompt, **processor_kwargs):
    return runner.processor(
        images=[image], text=[runner.format_prompt(prompt)], return_tensors="pt", **processor_kwargs
    )


def compute_reference_log_probs(model, inputs, response_ids):
    """Return the distribution before each of `response_ids` and after the last, from one call of the model."""
    response = torch.tensor([response_ids], dtype=torch.long)
    text_config = model.config.text_config
    if getattr(text_config, "is_encoder_decoder", False):
        start_ids = torch.tensor([[text_config.decoder_start_token_id]])
        sequence_inputs = {"decoder_input_ids": torch.cat([start_ids, response], dim=1)}
    else:
        input_ids = torch.cat([inputs["input_ids"], response], dim=1)
        sequence_inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    return model(**{**inputs, **sequence_inputs}).logits[0, -len(response_ids) - 1 :].log_softmax(dim=-1)


def compute_reference_score(model, inputs, prefix_ids, continuation_ids):
    log_probs = compute_reference_log_probs(model, inputs, prefix_ids + continuation_ids)[len(prefix_ids) :]
    return log_probs[range(len(continuation_ids)), continuation_ids].sum()


def check_log_probs(runner, encoded, prefix_ids, **processor_kwargs):
    log_probs = InferenceEngine(runner).compute_log_probs(
        encoded,
        PROMPTS,
        [[torch.tensor(token_ids) for token_ids in candidates] for candidates in CONTINUATIONS],
        response_prefix_ids=torch.tensor(prefix_ids) if prefix_ids else None,
    )
    assert len(log_probs) == len(IMAGES)
    for actual, image, prompt, candidates in zip(log_probs, IMAGES, PROMPTS, CONTINUATIONS):
        inputs = prepare_reference_inputs(runner, image, prompt, **processor_kwargs)
        expected = [compute_reference_score(runner.model, inputs, prefix_ids, token_ids) for token_ids in candidates]
        torch.testing.assert_close(actual, torch.stack(expected), **TOLERANCE)


@pytest.mark.parametrize("prefix_ids", [[], [20, 21, 22]], ids=["no-prefix", "response-prefix"])
def test_compute_log_probs_equals_teacher_forcing(runner, prefix_ids):
    check_log_probs(runner, encode_images(runner), prefix_ids)


@pytest.mark.parametrize("runner", ["idefics3", "smolvlm"], indirect=True)
@pytest.mark.parametrize(("split_tiles", "expected_tile_counts"), [(True, [5, 3]), (False, [1, 1])])
def test_compute_log_probs_scores_all_tiles_of_each_image(runner, split_tiles, expected_tile_counts):
    encoded = encode_images(runner, split_tiles)
    assert [image.tile_count for image in encoded.images] == expected_tile_counts
    check_log_probs(runner, encoded, [20], do_image_splitting=split_tiles)


def test_compute_log_probs_gradient_reaches_every_tile_of_scored_image(runner):
    images = [runner.preprocess_image(image, split_tiles=True) for image in IMAGES]
    pixel_values = [image.pixel_values.requires_grad_() for image in images]
    continuation_ids = CONTINUATIONS[0][0]
    log_probs = InferenceEngine(runner).compute_log_probs(
        runner.encode_images(images), PROMPTS, [[torch.tensor(continuation_ids)]] * len(images)
    )
    gradient, unscored_gradient = torch.autograd.grad(log_probs[0].sum(), pixel_values)

    inputs = prepare_reference_inputs(runner, IMAGES[0], PROMPTS[0])
    reference_pixels = inputs["pixel_values"].requires_grad_()
    (expected,) = torch.autograd.grad(
        compute_reference_score(runner.model, inputs, [], continuation_ids), reference_pixels
    )
    assert gradient.flatten(1).any(dim=1).all() and not unscored_gradient.any()
    torch.testing.assert_close(gradient, expected.view_as(gradient), atol=1e-3 * expected.abs().max().item(), rtol=0)


def test_compute_query_logits_equals_forward_pass_for_interleaved_queries(runner):
    cases = [
        (1, PROMPTS[0], [[30, 31], [], [8]], [20, 21]),
        (0, PROMPTS[1], [], []),
        (1, PROMPTS[1], [[9, 10, 11]], []),
        (1, "cat?", [], [22]),
    ]
    queries = [
        ResponseQuery(index, prompt, [torch.tensor(ids).long() for ids in responses], torch.tensor(prefix_ids).long())
        for index, prompt, responses, prefix_ids in cases
    ]
    all_logits = InferenceEngine(runner).compute_query_logits(encode_images(runner), queries)
    for logits, (index, prompt, responses, prefix_ids) in zip(all_logits, cases, strict=True):
        inputs = prepare_reference_inputs(runner, IMAGES[index], prompt)
        expected = [compute_reference_log_probs(runner.model, inputs, prefix_ids)[-1:]]
        for ids in responses:
            expected.append(compute_reference_log_probs(runner.model, inputs, prefix_ids + ids)[len(prefix_ids) + 1 :])
        torch.testing.assert_close(logits.log_softmax(dim=-1), torch.cat(expected), **TOLERANCE)


def test_compute_first_token_log_probs_equals_forward_pass(runner):
    prompts = [PROMPTS, PROMPTS[:1]]
    expected = [
        compute_reference_log_probs(runner.model, prepare_reference_inputs(runner, image, prompt), [])
        for image, image_prompts in zip(IMAGES, prompts)
        for prompt in image_prompts
    ]
    actual = InferenceEngine(runner).compute_first_token_log_probs(encode_images(runner), prompts)
    torch.testing.assert_close(actual, torch.cat(expected), **TOLERANCE)


@pytest.mark.parametrize("runner", ["idefics3"], indirect=True)
def test_class_name_scorer_scores_names_after_response_prefix(runner):
    class_names = ["cat", "teddy bear", "cup"]
    class_indices = [[1, 0], [2]]
    scores = ClassNameScorer(InferenceEngine(runner), class_names).compute_scores(encode_images(runner), class_indices)
    prefix_ids, *name_ids = runner.tokenizer([RESPONSE_PREFIX, *class_names], add_special_tokens=False)["input_ids"]
    for actual, image, indices in zip(scores, IMAGES, class_indices):
        inputs = prepare_reference_inputs(runner, image, QUESTION)
        expected = [compute_reference_score(runner.model, inputs, prefix_ids, name_ids[index]) for index in indices]
        torch.testing.assert_close(actual, torch.stack(expected), **TOLERANCE)
