import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save, save_file

from olmo_rl.data import hub as data_hub
from olmo_rl.data.rows import read_rows
from olmo_rl.errors import UsageError
from olmo_rl.nn import fingerprint
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.fingerprint import weights_fingerprint
from olmo_rl.nn.hub import model_commit, model_folder
from olmo_rl.recipes.laptop import tiny
from olmo_rl.run.revisions import pin_revisions, resolve_revisions
from olmo_rl.store import hub as store_hub
from tests.hub_server import Hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api

    server = Hub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache" / "hub"))
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache" / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # which is served by another host
    monkeypatch.setattr(
        datasets.config, "HUB_DATASETS_URL", server.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
    )
    monkeypatch.setattr(store_hub, "BUSY_WAITS", (0, 0))
    yield server
    server.close()
    HfFileSystem.clear_instance_cache()


def model_files(scale=1.0):
    files = {file.name: file.read_bytes() for file in model_folder("tiny").iterdir()}
    tensors = load_file(model_folder("tiny") / "model.safetensors")
    return files | {"model.safetensors": save({name: scale * tensor for name, tensor in tensors.items()})}


def data_files(answer):
    return {"README.md": b"Sums.", "train.jsonl": json.dumps({"question": "q", "answer": answer}).encode()}


def answers(source):
    return [row.ground_truth for row in read_rows(source)]


def test_of_many_that_load_only_one_asks_the_hub_and_it_outlasts_a_rate_limit(hub, caplog):
    hub.push("me/model", model_files())
    hub.push("me/sums", data_files(1))
    for load, name in ((model_folder, "me/model"), (answers, "me/sums")):
        hub.failures = [429, 503]
        with ThreadPoolExecutor(3) as pool:
            first, *others = pool.map(load, [name] * 3)
        assert others == [first, first]
        hub.requests.clear()
        assert load(name) == first and hub.requests == []
    assert caplog.text.count("Trying again") == 4


def test_what_the_hub_lacks_is_refused_with_no_retry(hub, caplog):
    hub.push("me/model", model_files())
    for load, name in ((model_folder, "me/other"), (model_folder, "me/model@v9"), (answers, "me/other")):
        with pytest.raises(UsageError, match="hub"):
            load(name)
    assert "Trying again" not in caplog.text
    with pytest.raises(UsageError, match="only a hub model"):
        ModelConfig("tiny", revision="v1").validate()


def test_pinned_revisions_hold_in_a_fresh_cache_after_the_hub_has_moved_on(hub, tmp_path, monkeypatch):
    model, data = hub.push("me/model", model_files()), hub.push("me/sums", data_files(1))
    config = tiny()
    config.model.name, config.dataset.sources = "me/model", ["me/sums", *config.dataset.sources]
    commits = resolve_revisions(config)
    assert commits == {"me/model": model, "me/sums": data}

    newer = hub.push("me/model", model_files(scale=2.0))
    hub.push("me/sums", data_files(2))
    # Only the config was fetched so far. The weights still come from its commit.
    assert weights_fingerprint("me/model") == weights_fingerprint("tiny")
    shutil.rmtree(tmp_path / "cache")
    assert (model_commit("me/model"), answers("me/sums")) == (newer, ["2"])
    pinned = pin_revisions(config, commits)
    assert (pinned.model.name, pinned.model.revision) == ("me/model", model)
    assert weights_fingerprint(pinned.model.source) == weights_fingerprint("tiny") != weights_fingerprint("me/model")
    assert answers(pinned.dataset.sources[0]) == ["1"]
    assert next(read_rows(pinned.dataset.sources[0])).source == "sums"

    hub.push("me/sums", data_files(3))
    monkeypatch.setattr(data_hub, "BRANCH_SECONDS", 0)
    assert answers("me/sums") == ["3"]


def test_a_download_that_was_cut_short_is_finished(hub):
    hub.push("me/model", model_files())
    template = model_folder("me/model") / "chat_template.jinja"
    template.unlink()
    assert model_folder("me/model") == template.parent and template.is_file()


@pytest.mark.parametrize("small", [True, False])
def test_a_fingerprint_follows_the_values_and_not_the_files(tmp_path, monkeypatch, small):
    if not small:
        monkeypatch.setattr(fingerprint, "SMALL_MODEL_BYTES", 0)
        monkeypatch.setattr(fingerprint, "_PIECE_BYTES", 64)
    folder = shutil.copytree(model_folder("tiny"), tmp_path / "copy")
    tensors = load_file(model_folder("tiny") / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def resharded():
        for file in set(files.values()):
            save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
        return weights_fingerprint(str(folder))

    assert resharded() == weights_fingerprint("tiny")
    changed = tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    changed[(100, 7) if small else ...] += 1e-3
    assert resharded() != weights_fingerprint("tiny")
