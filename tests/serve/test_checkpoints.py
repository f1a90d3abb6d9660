"""Named checkpoints: resuming, listing, deleting, and what a crash or damage leaves."""

import json
import os
import signal
import time

import pytest
import tinker
import torch

from olmo_rl.errors import UsageError
from olmo_rl.serve import checkpoints
from olmo_rl.serve.checkpoints import Address, CheckpointRecord, CheckpointStore, RunRecord
from olmo_rl.store.origin import Origin
from tests.serve.server import Server, probe, sample, train

MODEL_ID = f"{'a' * 32}:train:0"


def test_a_run_resumes_to_the_same_bits_after_the_server_is_killed(tmp_path):
    first = Server(tmp_path / "server").__enter__()
    try:
        with first.connect() as service:
            client = service.create_lora_training_client(
                "tiny", rank=5, train_attn=False, user_metadata={"a": "b"}
            ).result()
            train(client, 0, 1)
            path = client.save_state("step 2").result().path
            saved = probe(client)
            train(client, 2)
            expected = probe(client)
    finally:
        first.kill()

    with Server(tmp_path / "server") as second, second.connect() as service:
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        fresh_adam = service.create_training_client_from_state(path).result()
        assert torch.equal(probe(fresh_adam), saved)
        train(resumed, 2)
        train(fresh_adam, 2)
        assert torch.equal(probe(resumed), expected) and not torch.allclose(probe(fresh_adam), expected)
        run = service.create_rest_client().get_training_run_by_tinker_path(path).result()
        assert (run.user_metadata, run.lora_rank, run.last_checkpoint.tinker_path) == ({"a": "b"}, 5, path)

    with Server(tmp_path / "server", model="tiny-llama") as other, other.connect() as service:
        with pytest.raises(tinker.BadRequestError, match="trained on other weights"):
            service.create_sampling_client(path).result()
        with pytest.raises(tinker.RequestFailedError, match="other weights|one base model"):
            service.create_training_client_from_state(path).result()


def test_checkpoints_are_listed_replaced_and_deleted(server, service):
    client, rest = service.create_lora_training_client("tiny", rank=2).result(), service.create_rest_client()

    def listed():
        return {entry.checkpoint_id: entry for entry in rest.list_checkpoints(client.model_id).result().checkpoints}

    state = client.save_state("a", user_metadata={"note": "<b>"}).result().path
    sampler = client.save_weights_for_sampler("a", ttl_seconds=3600).result().path
    entries = listed()
    assert {name: entry.tinker_path for name, entry in entries.items()} == {
        "weights/a": state,
        "sampler_weights/a": sampler,
    }
    assert entries["weights/a"].user_metadata == {"note": "<b>"} and entries["weights/a"].expires_at is None
    assert entries["weights/a"].size_bytes > 2 * entries["sampler_weights/a"].size_bytes > 0
    assert [entry.tinker_path for entry in rest.list_user_checkpoints(limit=2).result().checkpoints] == [sampler, state]
    assert rest.list_training_runs(limit=1).result().training_runs[0].training_run_id == client.model_id
    assert rest.get_weights_info_by_tinker_path(state).result().lora_rank == 2

    train(client, 0)
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        client.save_state("a").result()
    client.save_state("a", overwrite=True).result()
    assert torch.equal(probe(service.create_training_client_from_state(state).result()), probe(client))
    with pytest.raises(tinker.RequestFailedError, match="holds no optimizer"):
        service.create_training_client_from_state_with_optimizer(sampler).result()

    rest.delete_checkpoint_from_tinker_path(state).result()
    rest.set_checkpoint_ttl_from_tinker_path(sampler, 1).result()
    time.sleep(1.1)
    with pytest.raises(tinker.BadRequestError, match="has no checkpoint"):
        service.create_sampling_client(sampler).result()
    assert listed() == {} and not server.checkpoint(state).exists() and not server.checkpoint(sampler).exists()


def test_a_damaged_checkpoint_is_named_and_not_loaded(server, service):
    client = service.create_lora_training_client("tiny", rank=2).result()
    path = client.save_state("a").result().path
    file = server.checkpoint(path) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    for load in (service.create_training_client_from_state, service.create_sampling_client):
        with pytest.raises(tinker.TinkerError, match="adapter_model.safetensors has changed"):
            load(path).result()
    assert sample(client.save_weights_and_get_sampling_client().result(), [3]).result().sequences


@pytest.mark.parametrize(
    "path",
    [
        f"tinker://{MODEL_ID}/weights/..",
        f"tinker://{MODEL_ID}/weights/",
        f"tinker://{MODEL_ID}/weights/a/b",
        f"tinker://{MODEL_ID}/weights/a\\b",
        f"tinker://{MODEL_ID}/weights/a\x00",
        f"tinker://{MODEL_ID}/weights/{'é' * 101}",
        f"tinker://{MODEL_ID}/weights/a#2",
        f"tinker://{MODEL_ID}/weights/50%25",
        f"tinker://{MODEL_ID}/../a",
        "tinker://../weights/a",
        "/some/folder",
    ],
)
def test_no_path_leaves_the_folder(path):
    with pytest.raises(UsageError):
        Address.parse(path)


def stored(folder):
    store, address = CheckpointStore(folder), Address(MODEL_ID, "weights", "a")
    store.add_run(RunRecord(MODEL_ID, "tiny", {}, 0.0, None))
    draft = store.new_draft()
    draft.mkdir(parents=True)
    (draft / "content").write_text("first")
    store.commit(draft, address, CheckpointRecord("tiny", {}, 0.0, None, None), Origin("tiny", None, "", None))
    return store, address


def test_a_death_between_the_renames_of_an_overwrite_leaves_the_old_checkpoint(tmp_path):
    store, address = stored(tmp_path)
    store.folder(address).rename(store.folder(address).with_name(".replaced-a"))
    with CheckpointStore(tmp_path).reading(address) as (folder, _):
        assert (folder / "content").read_text() == "first"


def test_a_later_format_is_refused_and_not_deleted(tmp_path):
    store, address = stored(tmp_path)
    file = store.folder(address) / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99, "expires": 1}))
    assert store.checkpoints(MODEL_ID) == []
    with pytest.raises(UsageError, match="Upgrade olmo-rl"):
        store.record(address)


def test_a_renamed_run_hides_no_other(tmp_path, caplog):
    store, address = stored(tmp_path)
    store.add_run(other := RunRecord(f"{'b' * 32}:train:0", "tiny", {}, 0.0, None))
    store.folder(address).parents[1].rename(tmp_path / "training_runs" / "best")
    store.delete_expired()
    assert store.runs() == [other] and "best is left out" in caplog.text


def signal_in_the_second_save():
    write_checksums, saves = checkpoints.write_checksums, []

    def slowly(folder):
        write_checksums(folder)
        saves.append(folder)
        if len(saves) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1.5)

    checkpoints.write_checksums = slowly


def test_a_save_that_is_under_way_at_a_signal_ends_whole(tmp_path):
    with Server(tmp_path / "server", prepare=signal_in_the_second_save) as server:
        client = server.connect().create_lora_training_client("tiny", rank=2).result()
        file = server.checkpoint(client.save_state("a").result().path) / "adapter_model.safetensors"
        before = file.read_bytes()
        train(client, 0)
        path = client.save_state("a", overwrite=True).result(timeout=30).path
        assert server.wait() == [0]
    with CheckpointStore(server.folder).reading(Address.parse(path)):
        assert file.read_bytes() != before
