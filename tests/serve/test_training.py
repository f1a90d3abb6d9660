"""The real SDK's training calls, against `Learner` and against values derived by hand."""

import numpy as np
import pytest
import tinker
import torch

from olmo_rl import LearnerConfig, LoraConfig, ModelConfig
from olmo_rl.types import Datum
from tests.serve.server import (
    ADAM,
    STEP,
    distributions,
    for_the_sdk,
    logprobs_of,
    probe,
    random_data,
    sample,
    train,
)


def direct(**options):
    lora = options.pop("lora", LoraConfig(rank=4))
    return LearnerConfig(precision="float32", **options).build(ModelConfig("tiny", lora=lora))


def client_of(service, **options):
    return service.create_lora_training_client("tiny", **{"rank": 4, "seed": 0} | options).result()


def probe_directly(learner):
    return torch.cat(learner.forward(random_data(99)))


@pytest.mark.parametrize("loss", ["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo"])
def test_each_loss_gives_the_bits_that_the_learner_gives(service, loss):
    client, learner = client_of(service), direct()
    settings = {"clip_high_threshold": 1.1} if loss in ("ppo", "gspo") else None
    if loss == "cispo":
        settings = {"clip_high_threshold": 1e39}  # Too large for float32.
    for seed in range(2):
        data = random_data(seed, loss=loss)
        forward = client.forward(for_the_sdk(data), loss, settings)
        backward, step = client.forward_backward(for_the_sdk(data), loss, settings), client.optim_step(ADAM)
        expected = learner.forward_backward(data, loss, settings)
        assert backward.result().metrics["loss:sum"] == expected.loss
        assert forward.result().metrics["loss:sum"] == pytest.approx(expected.loss, abs=1e-4)
        assert all(map(torch.equal, logprobs_of(backward.result()), expected.logprobs))
        assert step.result().metrics["grad_norm"] == learner.optim_step(**STEP).grad_norm > 0
    assert torch.equal(probe(client), probe_directly(learner))


def test_adams_settings_and_the_choice_of_layers_take_effect(service):
    client = client_of(service, rank=3, train_attn=False, train_unembed=False)
    learner = direct(lora=LoraConfig(rank=3, attention=False, unembedding=False), max_grad_norm=0.01)
    adam = tinker.AdamParams(learning_rate=0.1, beta1=0.5, beta2=0.6, eps=1e-3, weight_decay=0.5, grad_clip_norm=0.01)
    for seed in range(2):
        client.forward_backward(for_the_sdk(random_data(seed)), "cross_entropy")
        client.optim_step(adam)
        learner.forward_backward(random_data(seed), "cross_entropy")
        learner.optim_step(lr=0.1, betas=(0.5, 0.6), eps=1e-3, weight_decay=0.5)
    assert torch.equal(probe(client), probe_directly(learner))


def test_a_custom_loss_is_the_learners(service):
    def loss(data, logprobs):
        return -torch.nn.functional.logsigmoid(logprobs[0].sum() - logprobs[1].mean()), {"pairs": 1.0}

    client, learner, data = client_of(service), direct(), random_data(0, count=2)
    result = client.forward_backward_custom(for_the_sdk(data), loss).result()
    client.optim_step(ADAM)
    assert result.metrics["loss:sum"] == pytest.approx(learner.forward_backward_custom(data, loss).loss)
    learner.optim_step(**STEP)
    torch.testing.assert_close(probe(client), probe_directly(learner))


def trained_reference(server, client):
    """PEFT's copy of a client's present adapter, with gradients."""
    model = server.reference(client.save_weights_for_sampler("now").result().path)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    return model


def gradient_norm(model, loss):
    loss.backward()
    return float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))


def test_top_k_targets_have_the_loss_and_gradient_that_peft_gives(server, service):
    client = client_of(service)
    train(client, 0)
    model, random = trained_reference(server, client), np.random.default_rng(0)
    tokens, targets = list(range(5, 15)), torch.from_numpy(random.integers(0, 90, (10, 6)))
    weights = torch.from_numpy(random.random((10, 6)).astype("f4"))
    targets[:8], weights[:8] = 0, 0  # The SDK sends these as sparse rows.
    data = for_the_sdk([Datum(tokens, {"target_tokens": targets, "weights": weights})])
    assert data[0].loss_fn_inputs["weights"].sparse_crow_indices is not None
    result = client.forward_backward(data, "cross_entropy").result()

    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1).gather(1, targets)
    torch.testing.assert_close(logprobs_of(result)[0], expected.detach(), atol=1e-4, rtol=0)
    norm = gradient_norm(model, -(expected * weights).sum())
    assert client.optim_step(ADAM).result().metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)


def sampled_datum(prompt, sequence, advantage, offset=0):
    tokens, start = [*prompt, *sequence.tokens], len(prompt) - 1
    advantages = [0.0] * start + [advantage] * len(sequence.tokens)
    inputs = {"target_tokens": tokens[1:], "logprobs": [0.0] * start + sequence.logprobs, "advantages": advantages}
    spans = [
        tinker.PromptProvenanceSpan(sequence_id=sequence.sequence_id, offset=1, length=start),
        tinker.SampledProvenanceSpan(sequence_id=sequence.sequence_id, offset=offset, length=len(sequence.tokens)),
    ]
    read = [tinker.PromptProvenanceSpan(sequence_id=sequence.sequence_id, length=len(tokens) - 1)]
    datum = tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs)
    return datum.with_provenance(model_input=read, loss_fn_inputs=spans)


def test_stable_reinforce_centres_the_score_on_an_older_samplers_record(server, service):
    client, prompt = client_of(service), [5, 6, 7]
    sampler = client.save_weights_and_get_sampling_client(record_stability_info=True).result()
    sequences = sample(sampler, prompt, 2, seed=0).result().sequences
    train(client, 0, 1)
    model, base = trained_reference(server, client), server.reference()
    data = [
        sampled_datum(prompt, sequence, advantage) for sequence, advantage in zip(sequences, (1.0, -0.5), strict=True)
    ]
    result = client.forward_backward(data, "stable_reinforce").result()

    loss = 0
    for sequence, advantage, returned in zip(sequences, (1.0, -0.5), logprobs_of(result), strict=True):
        tokens = [*prompt, *sequence.tokens]
        learner_table = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        torch.testing.assert_close(returned, learner_table[range(10), tokens[1:]].detach(), atol=1e-4, rtol=0)
        for position in range(2, 10):
            q, head = distributions(base, tokens)[position].exp().topk(20)
            p = learner_table[position, head].exp().detach()
            drift = ((q - (1 - q.sum()) / (1 - p.sum()) * p) * learner_table[position, head]).sum()
            loss = loss - advantage * (learner_table[position, tokens[position + 1]] - drift)
    assert result.metrics["loss:sum"] == pytest.approx(loss.item(), abs=1e-3)
    assert client.optim_step(ADAM).result().metrics["grad_norm"] == pytest.approx(gradient_norm(model, loss), rel=1e-3)

    unrecorded = sample(client.save_weights_and_get_sampling_client().result(), prompt).result().sequences[0]
    for datum, message in [
        (sampled_datum(prompt, unrecorded, 1.0), "record_stability_info=True"),
        (sampled_datum(prompt, sequences[0], 1.0, offset=1), "not the tokens"),
        (for_the_sdk(random_data(0, loss="ppo"))[0], "with_provenance"),
    ]:
        with pytest.raises(tinker.RequestFailedError, match=message):
            client.forward_backward([datum], "stable_reinforce").result()


def test_one_clients_results_do_not_depend_on_anothers_calls(server, service):
    alone = client_of(service)
    train(alone, 0, 1, 2)
    with server.connect() as other_service:
        crowded, other = client_of(service), client_of(other_service, rank=16, seed=5)
        poison = random_data(7)
        poison[0].loss_fn_inputs["weights"][1] = np.nan
        for seed in range(3):
            crowded.forward_backward(for_the_sdk(random_data(seed)), "cross_entropy").result()
            other.forward_backward(for_the_sdk(poison if seed == 1 else random_data(8)), "cross_entropy").result()
            crowded.optim_step(ADAM).result()
            if seed == 1:
                with pytest.raises(tinker.RequestFailedError, match="not finite"):
                    other.optim_step(ADAM).result()
            else:
                other.optim_step(ADAM).result()
        assert torch.equal(probe(crowded), probe(alone))
        assert probe(other).isfinite().all() and not torch.equal(probe(other), probe(alone))


def test_a_batch_split_over_chunks_or_calls_gives_the_same_update(service):
    data = random_data(0, count=1100)  # The SDK cuts it after 1,024, and sends the first chunk last.
    chunked, split, learner = client_of(service), client_of(service), direct()
    result = chunked.forward_backward(for_the_sdk(data), "cross_entropy")
    for start in (0, 400, 800):
        split.forward_backward(for_the_sdk(data[start : start + 400]), "cross_entropy")
    expected = learner.forward_backward(data, "cross_entropy")
    norm = learner.optim_step(lr=1e-2, eps=1e-2).grad_norm
    for client in (chunked, split):
        step = client.optim_step(tinker.AdamParams(learning_rate=1e-2, eps=1e-2)).result()
        assert step.metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(probe(client), probe_directly(learner), atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.cat(logprobs_of(result.result())), torch.cat(expected.logprobs))


def test_what_is_not_served_is_refused_by_name_and_the_client_goes_on(service):
    client, good = client_of(service), random_data(0)[0]

    def changed(tokens=None, **inputs):
        return for_the_sdk([Datum(tokens or good.model_input, good.loss_fn_inputs | inputs)])

    image = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=1)])
    refusals = {
        "does not read 'mask'": lambda: client.forward_backward(changed(mask=[1.0]), "cross_entropy"),
        "lacks 'logprobs'": lambda: client.forward(changed(), "ppo"),
        "weights has the shape": lambda: client.forward(changed(weights=[1.0]), "cross_entropy"),
        "holds 100000": lambda: client.forward(changed([100_000] * len(good.model_input)), "cross_entropy"),
        "limit is 512": lambda: client.forward(changed([3] * 513), "cross_entropy"),
        "The loss 'custom'": lambda: client.forward(changed(), "custom"),
        "no setting 'beta'": lambda: client.forward(changed(), "cross_entropy", {"beta": 1}),
        "type 'image'": lambda: client.forward([tinker.Datum(image, changed()[0].loss_fn_inputs)], "cross_entropy"),
        "beta1 cannot be 1.0": lambda: client.optim_step(tinker.AdamParams(beta1=1)),
        "eps cannot be 1e-50": lambda: client.optim_step(tinker.AdamParams(eps=1e-50)),
        "optimizer 'dimuon'": lambda: client.optim_step(tinker.types.DimuonParams(learning_rate=0.1)),
        "cannot be named '../x'": lambda: client.save_state("../x"),
        "cannot be named '..'": lambda: client.save_weights_for_sampler(".."),
        "ttl_seconds": lambda: client.save_state("x", ttl_seconds=-1),
    }
    for message, call in refusals.items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            call().result()
    fresh = client_of(service)
    train(client, 0)
    train(fresh, 0)
    assert torch.equal(probe(client), probe(fresh))

    with pytest.raises(tinker.RequestFailedError, match="one base model 'tiny'"):
        service.create_lora_training_client("Qwen/Qwen3-8B").result()
    with pytest.raises(tinker.RequestFailedError, match="limits.lora_rank"):
        client_of(service, rank=129)
    with pytest.raises(tinker.NotFoundError, match="publish is not served"):
        service.create_rest_client().publish_checkpoint_from_tinker_path(client.save_state("x").result().path).result()


def test_the_client_can_load_the_tokenizer(service):
    tokenizer = client_of(service).get_tokenizer()
    assert tokenizer.decode(tokenizer.encode("1 + 2")) == "1 + 2"
    assert [model.model_name for model in service.get_server_capabilities().supported_models] == ["tiny"]
