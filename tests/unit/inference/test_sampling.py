"""Sampling and per-token logits, against the forward pass of the transformers models."""

import pytest
import torch

from eagle_swap.errors import ConfigError
from eagle_swap.inference import InferenceConfig, InferenceEngine, ResponseQuery
from eagle_swap.inference.sampling import GumbelSampler
from helpers.hosts import PROMPTABLE_HOSTS, compute_reference_logits
from helpers.runners import create_fractal_image, load_fp32_runner

IMAGES = [create_fractal_image(size, index) for index, size in enumerate([(90, 30), (50, 50), (40, 70)])]
PROMPTS = ["What is here?", "cat", "Name one object in the photo."]


def build_queries(responses):
    return [ResponseQuery(i, PROMPTS[i], [torch.tensor(ids, dtype=torch.long)]) for i, ids in enumerate(responses)]


def encode_images(runner):
    return runner.encode_images([runner.preprocess_image(image, split_tiles=True) for image in IMAGES])


@pytest.mark.parametrize("varied", ["seed", "step"])
def test_perturb_logits_samples_the_tempered_softmax(varied):
    logits, sample_count = torch.tensor([[1.0, 0.0, -1.0, 0.5, -torch.inf]]), 4000
    sampler = GumbelSampler(0.7, range(sample_count))
    arguments = [([index], 0) if varied == "seed" else ([0], index) for index in range(sample_count)]
    token_ids = torch.cat([sampler.perturb_logits(logits, *pair).argmax(dim=1) for pair in arguments])
    frequencies = token_ids.bincount(minlength=5) / sample_count
    torch.testing.assert_close(frequencies, (logits[0] / 0.7).softmax(dim=0), atol=0.025, rtol=0)


@pytest.mark.parametrize("host", PROMPTABLE_HOSTS)
def test_sample_responses_follows_the_logits_of_transformers_with_any_batching(get_model_directory, host):
    runner = load_fp32_runner(get_model_directory(host))
    runner.language_model.generation_config.eos_token_id = [2, 4]  # the reference rejects a sampled image token
    config, encoded, seeds = InferenceConfig(max_new_tokens=6), encode_images(runner), [5, 6, 7]
    engine = InferenceEngine(runner, config)
    random_state = torch.get_rng_state()
    responses = [output.token_ids for output in engine.sample_responses(encoded, PROMPTS, seeds, 0.7)]
    assert torch.equal(torch.get_rng_state(), random_state)
    unbatched = InferenceEngine(runner, config, token_budget=1).sample_responses(encoded, PROMPTS, seeds, 0.7)
    assert [output.token_ids for output in unbatched] == responses
    assert [output.token_ids for output in engine.sample_responses(encoded, PROMPTS, [1, 2, 3], 0.7)] != responses

    sampler = GumbelSampler(0.7, seeds)
    for index, logits in enumerate(engine.compute_query_logits(encoded, build_queries(responses))):
        expected_logits = compute_reference_logits(runner, IMAGES[index], PROMPTS[index], responses[index])
        torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)
        for step, token_id in enumerate(responses[index]):
            assert sampler.perturb_logits(expected_logits[step, None], [index], step).argmax() == token_id


def test_sample_responses_keeps_each_seed_when_other_rows_finish(get_model_directory):
    runner = load_fp32_runner(get_model_directory("llava"))
    runner.language_model.generation_config.eos_token_id = list(range(30))
    engine = InferenceEngine(runner, InferenceConfig(max_new_tokens=12))
    encoded = encode_images(runner).select([0] * 8)
    outputs = engine.sample_responses(encoded, ["cat"] * 8, range(8), 1)
    assert len({len(output.token_ids) for output in outputs}) > 3
    for seed, output in enumerate(outputs):
        assert engine.sample_responses(encoded.select([0]), ["cat"], [seed], 1)[0].token_ids == output.token_ids


@pytest.mark.parametrize("host", ["llava", "blip2-t5"])
def test_compute_query_logits_returns_one_row_for_an_empty_response(get_model_directory, host):
    runner = load_fp32_runner(get_model_directory(host))
    logits = InferenceEngine(runner).compute_query_logits(encode_images(runner), build_queries([(), (8, 9), ()]))
    assert [len(rows) for rows in logits] == [1, 3, 1]
    torch.testing.assert_close(
        logits[0], compute_reference_logits(runner, IMAGES[0], PROMPTS[0], ()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("decoding", "seeds", "temperature", "message"),
    [("greedy", [1], 1, "`seeds`"), ("greedy", [1, 2, 3], 0, "`temperature`"), ("host", [1, 2, 3], 1, "`decoding`")],
)
def test_sample_responses_rejects_invalid_arguments(get_model_directory, decoding, seeds, temperature, message):
    runner = load_fp32_runner(get_model_directory("llava"))
    engine = InferenceEngine(runner, InferenceConfig(decoding=decoding))
    with pytest.raises(ConfigError, match=message):
        engine.sample_responses(encode_images(runner), PROMPTS, seeds, temperature)
