"""The real SDK's sampling calls, against transformers and PEFT."""

import pickle

import pytest
import tinker

from olmo_rl.nn.hub import load_tokenizer, stop_tokens
from tests.serve.server import assert_drawn_from, assert_scores_as, distributions, sample, train

PROMPT = list(range(3, 43))


def trained_sampler(server, service, **options):
    client = service.create_lora_training_client(server.model, **{"rank": 4, "seed": 0} | options).result()
    train(client, 0, 1)
    path = client.save_weights_for_sampler("trained").result().path
    return service.create_sampling_client(path).result(), server.reference(path)


def assert_adapters_sample_together(server, service):
    """With one prompt, so that a cache shared between adapters would show."""
    pairs = [(service.create_sampling_client(base_model=server.model).result(), server.reference())]
    for seed, options in enumerate([{"rank": 3}, {"rank": 16, "train_mlp": False}, {"train_unembed": False}, {}]):
        pairs.append(trained_sampler(server, service, seed=seed, **options))
    futures = [[sample(sampler, PROMPT, 2, max_tokens=length) for sampler, _ in pairs] for length in (40, 5)]
    for row in futures:
        for future, (_, model) in zip(row, pairs, strict=True):
            assert_drawn_from(model, PROMPT, future.result())
    with pytest.raises(AssertionError):
        assert_drawn_from(pairs[1][1], PROMPT, futures[0][2].result())


def test_each_sampler_draws_from_its_own_adapter(server, service):
    assert_adapters_sample_together(server, service)


def test_prompt_and_top_k_logprobs_are_those_of_peft(server, service):
    sampler, model = trained_sampler(server, service)
    assert_scores_as(model, sampler)
    assert_scores_as(server.reference(), service.create_sampling_client(base_model="tiny").result())


def test_a_snapshot_stays_and_an_inflight_sampler_moves_on(server, service):
    client = service.create_lora_training_client("tiny", rank=4).result()
    snapshot = client.save_weights_and_get_sampling_client().result()
    inflight = client.save_weights_and_get_sampling_client(kind="inflight").result()
    train(client, 0, 1)
    client.save_weights_and_get_sampling_client(kind="inflight").result()
    path = client.save_weights_for_sampler("later").result().path
    named, trained = service.create_sampling_client(path).result(), server.reference(path)
    service.create_rest_client().delete_checkpoint_from_tinker_path(path).result()
    assert_drawn_from(server.reference(), PROMPT, sample(snapshot, PROMPT).result())
    for sampler in (inflight, named):
        assert_drawn_from(trained, PROMPT, sample(sampler, PROMPT).result())


def test_seeds_and_truncation(server, service):
    sampler, model = service.create_sampling_client(base_model="tiny").result(), server.reference()

    def tokens(client=sampler, **parameters):
        return [tuple(sequence.tokens) for sequence in sample(client, PROMPT, 4, **parameters).result().sequences]

    assert tokens(seed=1) == tokens(pickle.loads(pickle.dumps(sampler)), seed=1) != tokens(seed=2)
    assert len(set(tokens(seed=1))) == 4 and tokens() != tokens()
    assert tokens(top_k=1) == tokens(temperature=0) == tokens(top_p=1e-6)

    response = sample(sampler, PROMPT, 32, max_tokens=1, top_k=3, seed=0, options={"topk_sample_logprobs": 5}).result()
    best = distributions(model, PROMPT)[-1].topk(3)
    expected = dict(zip(best.indices.tolist(), best.values.log_softmax(0).tolist(), strict=True))
    assert {sequence.tokens[0] for sequence in response.sequences} == set(expected)
    for sequence in response.sequences:
        assert sequence.logprobs[0] == pytest.approx(expected[sequence.tokens[0]], abs=1e-4)
        assert dict(sequence.topk_logprobs[0]) == pytest.approx(expected, abs=1e-4)


def test_stops_are_kept_and_only_an_empty_list_passes_the_end_of_sequence(service):
    sampler, ends = service.create_sampling_client(base_model="tiny").result(), set(stop_tokens("tiny"))

    prompt = PROMPT * 10

    def drawn(stop):
        return sample(sampler, prompt, 8, max_tokens=None, seed=0, stop=stop).result().sequences

    whole = drawn([])
    assert {(len(sequence.tokens), sequence.stop_reason) for sequence in whole} == {(512 - 400, "length")}
    (seven,) = load_tokenizer("tiny").encode("7")
    for stop, stopping in [(None, ends), ([seven], {seven, *ends}), ("7", {seven, *ends}), (["7"], {seven, *ends})]:
        sequences = drawn(stop)
        assert "stop" in [sequence.stop_reason for sequence in sequences]
        for sequence, unstopped in zip(sequences, whole, strict=True):
            length = next((place + 1 for place, token in enumerate(unstopped.tokens) if token in stopping), 112)
            assert sequence.tokens == unstopped.tokens[:length]


def test_a_bad_sample_is_refused_by_name(service):
    sampler = service.create_sampling_client(base_model="tiny").result()
    refusals = {
        "limit of 512": lambda: sample(sampler, PROMPT, max_tokens=500),
        "outside the model's vocabulary": lambda: sample(sampler, [10**6]),
        "prompt is empty": lambda: sample(sampler, []),
        "temperature": lambda: sample(sampler, PROMPT, temperature=-1),
        "top_k": lambda: sample(sampler, PROMPT, top_k=-2),
        "limits.samples": lambda: sample(sampler, PROMPT, 5000),
        "limits.top_logprobs": lambda: sample(sampler, PROMPT, options={"topk_prompt_logprobs": 129}),
        "prompt_alt_tokens_k is not served": lambda: sample(sampler, PROMPT, options={"prompt_alt_tokens_k": 1}),
    }
    for message, call in refusals.items():
        with pytest.raises(tinker.TinkerError, match=message):
            call().result()
    with pytest.raises(tinker.BadRequestError, match="one base model"):
        service.create_sampling_client(base_model="other").result()
    assert len(sample(sampler, PROMPT).result().sequences[0].tokens) == 8
