"""The same calls with a sharded learner, with vLLM, and with an engine that dies."""

import os
import re
import signal
import time

import pytest
import tinker
import torch

from olmo_rl.engines.embedded.model import Model
from tests.engines import vllm_on_cpu
from tests.serve.server import STEP, Server, assert_drawn_from, assert_scores_as, probe, random_data, sample, train
from tests.serve.test_sampling import PROMPT, assert_adapters_sample_together, trained_sampler
from tests.serve.test_training import client_of, direct, probe_directly


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], id="fsdp"),
        pytest.param(["--learner.cp_config.degree=2"], id="cp", marks=pytest.mark.full),
        pytest.param(["--learner.dp_config.name=ddp"], id="ddp", marks=pytest.mark.full),
    ],
)
def test_two_ranks_give_what_one_learner_gives(tmp_path, flags):
    learner = direct()
    with (
        Server(tmp_path / "server", "--learner.pack_tokens=24", *flags, ranks=2) as server,
        server.connect() as service,
    ):
        client, other = client_of(service), client_of(service, rank=7, train_attn=False)
        for seed in range(2):
            step = train(client, seed)[1]
            train(other, seed + 10)
            learner.forward_backward(random_data(seed), "cross_entropy")
            assert step.metrics["grad_norm"] == pytest.approx(learner.optim_step(**STEP).grad_norm, rel=1e-3)
        torch.testing.assert_close(probe(client), probe_directly(learner), atol=2e-3, rtol=0)
        with pytest.raises(tinker.RequestFailedError, match="holds 5000"):
            datum = tinker.Datum(tinker.ModelInput.from_ints([5000]), {"target_tokens": [1], "weights": [1.0]})
            client.forward_backward([datum], "cross_entropy").result()

        path = client.save_state("a").result().path
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        assert_drawn_from(
            server.reference(path), PROMPT, sample(service.create_sampling_client(path).result(), PROMPT).result()
        )
        assert_scores_as(server.reference(path), service.create_sampling_client(path).result())
        train(client, 2)
        train(resumed, 2)
        assert torch.equal(probe(resumed), probe(client))


def test_the_death_of_a_rank_ends_the_server_and_its_clients_calls(tmp_path):
    server = Server(tmp_path / "server", ranks=2).__enter__()
    try:
        waiting = sample(
            server.connect().create_sampling_client(base_model="tiny").result(), [3], 1024, max_tokens=None
        )
        time.sleep(0.5)
        server.processes[1].kill()
        with pytest.raises(tinker.RequestFailedError, match="server has failed"):
            waiting.result(timeout=60)
        assert server.wait(60)[0] == 1 and "Rank 1 died" in server.output()
    finally:
        server.kill()


@pytest.mark.parametrize("model", ["tiny", pytest.param("tiny-olmo3", marks=pytest.mark.full)])
def test_vllm_samples_from_several_adapters(tmp_path, model):
    flags = [*vllm_on_cpu.OVERRIDES, "--limits.context=512", "--limits.lora_rank=16", "--limits.adapters=3"]
    flags.append("--engine.max_restarts=0")
    server = Server(tmp_path / "server", *flags, model=model, environment=vllm_on_cpu.ENVIRONMENT)
    with server, server.connect() as service:
        assert_adapters_sample_together(server, service)
        sampler, reference = trained_sampler(server, service)
        assert_scores_as(reference, sampler)


@pytest.mark.full
def test_a_sample_outlives_its_engines(tmp_path):
    with Server(tmp_path / "server", "--engine.count=2") as server, server.connect() as service:
        sampler, reference = trained_sampler(server, service)
        futures = [sample(sampler, PROMPT, 32, max_tokens=900, options={"topk_sample_logprobs": k}) for k in (0, 2)]
        time.sleep(1.2)
        assert not any(future.done() for future in futures)
        for pid in re.findall(r"is process (\d+)", (server.folder / "serve.log").read_text()):
            os.kill(int(pid), signal.SIGKILL)
        for future in futures:
            assert_drawn_from(reference, PROMPT, future.result())
        assert len(futures[1].result().sequences[0].topk_logprobs) == 900
        assert server.output().count("Restarting engine") == 2


def test_a_mixture_of_experts_trains_all_but_its_experts(tmp_path):
    with Server(tmp_path / "server", model="tiny-moe") as server, server.connect() as service:
        with pytest.raises(tinker.RequestFailedError, match="train_mlp=False"):
            service.create_lora_training_client("tiny-moe").result()
        sampler, reference = trained_sampler(server, service, train_mlp=False)
        assert_drawn_from(reference, PROMPT, sample(sampler, PROMPT).result())


def fail_every_adapted_step():
    logits = Model.logits

    def failing(self, tokens, attention, indices, adapters):
        assert not adapters.members, "the planted fault"
        return logits(self, tokens, attention, indices, adapters)

    Model.logits = failing


def test_the_server_ends_when_its_engine_cannot_be_restarted(tmp_path):
    server = Server(tmp_path / "server", "--engine.max_restarts=1", prepare=fail_every_adapted_step).__enter__()
    try:
        sampler = client_of(server.connect()).save_weights_and_get_sampling_client().result()
        with pytest.raises(tinker.RequestFailedError, match="engine.max_restarts"):
            sample(sampler, PROMPT).result(timeout=30)
        assert server.wait(60) == [1] and "the planted fault" in server.output()
    finally:
        server.kill()
