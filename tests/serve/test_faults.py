"""Lost connections, repeats, gaps, dead clients, limits and the server's own end."""

import asyncio
import random
import re
import socket
import time

import httpx
import psutil
import pytest
import tinker
import torch
from tinker.proto import tinker_public_pb2 as pb

from olmo_rl.cli.main import main
from olmo_rl.serve.config import Limits
from olmo_rl.serve.ordering import CallOrder
from olmo_rl.serve.results import Results
from tests.jobs import wait_until
from tests.serve.proxy import DroppingProxy
from tests.serve.server import STEP, Server, probe, random_data, sample, train
from tests.serve.test_training import client_of, direct, probe_directly


def test_dropped_connections_change_no_bit(server):
    learner, proxy = direct(), DroppingProxy(server.url, chance=0.06, seed=0)
    with server.connect(proxy.url) as service:
        client = client_of(service)
        base = service.create_sampling_client(base_model="tiny").result()
        expected_tokens = sample(base, [3, 4], seed=0).result().sequences[0].tokens
        proxy.is_dropping, steps = True, 0
        while min(proxy.drops.values()) < 4:
            samples = [sample(base, [3, 4], seed=0) for _ in range(2)]
            train(client, *range(steps, steps + 4))
            steps += 4
            assert [future.result().sequences[0].tokens for future in samples] == [expected_tokens] * 2
        proxy.is_dropping = False
        for seed in range(steps):
            learner.forward_backward(random_data(seed), "cross_entropy")
            learner.optim_step(**STEP)
        assert torch.equal(probe(client), probe_directly(learner))
    proxy.close()


@pytest.mark.parametrize("seed", range(20))
def test_calls_run_once_and_in_order_however_they_arrive(seed):
    async def scenario():
        generator, ran, results = random.Random(seed), [], Results(60)
        order = CallOrder("model", results, Limits())
        arrivals = [*range(1, 21), *generator.choices(range(1, 21), k=20)]
        generator.shuffle(arrivals)
        for number in arrivals:

            async def work(number=number):
                await asyncio.sleep(0)
                ran.append(number)
                if number % 5 == 0:
                    raise ValueError("It fails, and the next one runs.")
                return {"number": number}

            assert order.submit(number, work, 1) == f"model:{number}"
            for _ in range(generator.randrange(4)):
                await asyncio.sleep(0)
        await order.drained()
        assert ran == list(range(1, 21))
        assert await results.fetch("model:7", 1) == {"number": 7}

    asyncio.run(scenario())


def test_a_gap_and_a_full_queue_fail_calls_and_hold_up_none():
    async def scenario():
        results = Results(60)
        order = CallOrder("model", results, Limits(gap_seconds=0.05, queued_calls=2, queued_mib=1))

        async def work():
            return {}

        async def outcome(number, size=1):
            return (await results.fetch(order.submit(number, work, size), 5)).get("error", "ran")

        order.submit(2, work, 1)
        order.submit(3, work, 1)
        assert "limits.queued_calls" in await outcome(4)
        assert "Call 1 of this training client did not arrive" in await outcome(2)
        assert "Call 1" in await outcome(3)
        assert "no result" in await outcome(1)  # Too late: the calls that it should have come before have failed.
        assert "limits.queued_mib" in await outcome(5, size=2**21)
        assert await outcome(6) == "ran"

    asyncio.run(scenario())


def open_model(raw):
    """A client that makes one model, and then never beats."""
    session = raw.post("create_session", json={}).json()["session_id"]
    request = {"session_id": session, "model_seq_id": 0, "base_model": "tiny", "lora_config": {"rank": 2}}
    return session, result_of(raw, "create_model", request)


def result_of(raw, path, body):
    return raw.post("retrieve_future", json={"request_id": raw.post(path, json=body).json()["request_id"]}).json()


def test_limits_refuse_and_a_dead_clients_resources_are_freed(tmp_path):
    limits = ["models=1", "sessions=3", "silence_seconds=2", "request_mib=1", "scratch_gib=0.0006", "queued_samples=2"]
    with Server(tmp_path / "server", *(f"--limits.{limit}" for limit in limits)) as server, server.raw() as raw:
        session, created = open_model(raw)
        samplers = []
        for number in (1, 2, 3):
            saved = result_of(raw, "save_weights_for_sampler", {"model_id": created["model_id"], "seq_id": number})
            samplers.append(saved["sampling_session_id"])
        request = {"seq_id": 0, "prompt": {"chunks": [{"type": "encoded_text", "tokens": [3]}]}, "sampling_params": {}}
        assert (
            "limits.scratch_gib" in result_of(raw, "asample", request | {"sampling_session_id": samplers[0]})["error"]
        )
        assert len(list((server.folder / ".scratch").iterdir())) == 2
        request |= {"sampling_session_id": samplers[2], "num_samples": 2, "sampling_params": {"stop": []}}
        endless = raw.post("asample", json=request).json()
        assert raw.post("asample", json=request).json() == endless
        assert raw.post("asample", json=request | {"seq_id": 1}).status_code == 429
        raw.post("cancel_future", json=endless)
        assert "cancelled" in raw.post("retrieve_future", json=endless).json()["error"]
        assert raw.post("asample", json=request | {"seq_id": 1}).status_code == 200

        assert "limits.models" in open_model(raw)[1]["error"]
        raw.post("create_session", json={})
        assert "limits.sessions" in raw.post("create_session", json={}).json()["detail"]
        large = pb.ForwardBackwardRequest(model_id=created["model_id"], seq_id=4, loss_fn="cross_entropy")
        large.data.add().model_input.add().encoded_text.tokens = bytes(2**20)
        refused = raw.post("forward_backward", content=large.SerializeToString()).json()
        assert "limits.request_mib" in raw.post("retrieve_future", json=refused).json()["error"]
        assert "error" not in result_of(raw, "optim_step", {"model_id": large.model_id, "seq_id": 5, "adam_params": {}})

        wait_until(lambda: not list((server.folder / ".scratch").iterdir()))
        assert raw.post("session_heartbeat", json={"session_id": session}).status_code == 410
        assert (
            "has ended" in raw.post("optim_step", json={"model_id": created["model_id"], "seq_id": 6}).json()["detail"]
        )
        wait_until(lambda: server.output().count("has gone silent") == 3)
        assert "error" not in open_model(raw)[1]


def test_malformed_requests_get_a_reason_and_no_server_error(server):
    with server.raw() as raw:
        session, created = open_model(raw)
        step = {"model_id": created["model_id"], "adam_params": {}}
        assert "'turbo' is not served" in result_of(raw, "optim_step", step | {"seq_id": 1, "turbo": True})["error"]
        assert "error" not in result_of(raw, "optim_step", step | {"seq_id": 2, "turbo": None})
        for path in ("create_model", "optim_step", "asample", "forward_backward", "weights_info", "retrieve_future"):
            for content in (b"", b"[]", b"\xff\xff", b'{"model_id": 3, "session_id": [], "tinker_path": "\\ud800"}'):
                response = raw.post(path, content=content)
                assert response.status_code == 400 and "failed" not in response.json()["detail"], (path, content)
        assert raw.get("checkpoints", params={"limit": -1}).status_code == 400
        raw.post(f"sessions/{session}/finish")


def test_it_listens_on_loopback_needs_its_key_and_tells_waiting_clients_when_it_stops(tmp_path):
    with Server(tmp_path / "server", environment={"OLMO_RL_API_KEY": ""}) as server:
        key = re.search(r"TINKER_API_KEY=(tml-\S{24,})", server.output())[1]
        sockets = psutil.Process(server.processes[0].pid).net_connections()
        assert {entry.laddr.ip for entry in sockets if entry.status == "LISTEN"} == {"127.0.0.1"}
        for headers, status in (({}, 401), ({"X-API-Key": key[:-1]}, 401), ({"X-API-Key": key}, 200)):
            assert httpx.get(f"{server.url}/api/v1/healthz", headers=headers).status_code == status

        service = tinker.ServiceClient(base_url=server.url, api_key=key)
        waiting = sample(service.create_sampling_client(base_model="tiny").result(), [3], 1024, max_tokens=None)
        time.sleep(0.5)
        assert server.stop() == [0]
        with pytest.raises(tinker.RequestFailedError, match="server has stopped"):
            waiting.result(timeout=20)
        assert key not in (server.folder / "serve.log").read_text()


@pytest.mark.parametrize(
    ("flags", "key", "message"),
    [
        ([], "secret", "begins with 'tml-'"),
        (["--port", "70000"], "", "--port must be"),
        (["--port", "TAKEN"], "", "Choose another --port"),
        (["--limits.modles=3"], "", "Did you mean 'limits.models'"),
        (["--limits.models=0"], "", "limits.models must be above 0"),
        (["--learner.optim.lr=1"], "", "Remove learner.optim"),
        (["--model.lora.rank=4"], "", "each client chooses"),
        (["--port", "0", "--limits.context=100000000"], "", "limits.context is above"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(flags, key, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OLMO_RL_API_KEY", key)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        assert main(["serve", "tiny", "--save-folder", str(tmp_path / "server"), *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "server").exists()


@pytest.mark.full
@pytest.mark.timeout(900)
def test_memory_stays_flat_over_a_thousand_steps_that_each_save_a_sampler(tmp_path):
    with Server(tmp_path / "server") as server, server.connect() as service:
        client, process = client_of(service, rank=64), psutil.Process(server.processes[0].pid)
        first = client.save_weights_and_get_sampling_client().result()
        expected = sample(first, [3], seed=0).result().sequences[0].logprobs
        memory = []
        for step in range(1000):
            train(client, step % 10)
            sample(client.save_weights_and_get_sampling_client(record_stability_info=True).result(), [3], 2).result()
            memory.append(process.memory_info().rss)
        saved = sum(file.stat().st_size for file in (server.folder / ".scratch").rglob("adapter_model.safetensors"))
        print(f"Grew by {(memory[-1] - memory[100]) / 2**20:.1f} MiB beside {saved / 2**20:.0f} MiB of samplers")
        assert memory[-1] - memory[100] < saved / 20
        assert sample(first, [3], seed=0).result().sequences[0].logprobs == expected
