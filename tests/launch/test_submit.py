"""The real beaker-py against a stand-in server, and the dry run against nothing."""

import io
import json
import socket
import tarfile
from pathlib import Path

import pytest

import olmo_rl

QWEN = "qwen3-4b-dapo-math"
WEKA = "--launch.weka.data=/weka/data"


def archive_of(beaker):
    (files,) = beaker.datasets.values()
    with tarfile.open(fileobj=io.BytesIO(files["job.tar.gz"])) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def test_the_dry_run_is_what_is_submitted(launch, request, monkeypatch):
    arguments = [
        *("olmo3-7b-math", "--launch.workspace=ai2/lab", "--launch.budget=ai2/research", "--launch.priority=high"),
        *("--launch.retries=2", "--launch.image=ada/mine", "--launch.env.NCCL_DEBUG=WARN"),
        *("--launch.secrets.WANDB_API_KEY=ada_wandb", "--trainer.callbacks.wandb.enabled"),
    ]
    with monkeypatch.context() as offline:
        for name in ("socket.socket.connect", "socket.getaddrinfo", "grpc.secure_channel"):
            offline.setattr(name, lambda *_, **__: pytest.fail("a dry run used the network"))
        printed, _ = launch(*arguments, "--dry-run")
    beaker = request.getfixturevalue("beaker")
    url, _ = launch(*arguments)

    spec = beaker.experiments["olmo3-7b-math"]
    assert spec == json.loads(printed.replace("YOUR-BEAKER-NAME", "ada"))
    assert url == f"{beaker.address}/ex/olmo3-7b-math\n"
    (task,) = spec["tasks"]
    assert (spec["budget"], spec["retry"]) == ("ai2/research", {"allowedTaskRetries": 2})
    assert task["context"] == {"priority": "high", "preemptible": True}
    assert task["constraints"] == {"cluster": ["ai2/jupiter", "ai2/ceres"]}
    assert (task["image"], task["replicas"], task["resources"]["gpuCount"]) == ({"beaker": "ada/mine"}, 4, 8)
    assert (
        task["leaderSelection"] and task["hostNetworking"] and task["propagateFailure"] and task["propagatePreemption"]
    )
    assert {"name": "WANDB_API_KEY", "secret": "ada_wandb"} in task["envVars"]
    assert [variable["value"] for variable in task["envVars"] if variable["name"] == "NCCL_DEBUG"] == ["WARN"]
    (dataset,) = beaker.committed
    assert {mount["mountPath"]: mount["source"] for mount in task["datasets"]} == {
        "/olmo-rl": {"beaker": f"ada/{dataset}"},
        "/weka/oe-adapt-default": {"weka": "oe-adapt-default"},
    }
    assert task["arguments"][-1] == "/weka/oe-adapt-default/olmo-rl/ada/runs/olmo3-7b-math"
    assert not any("secrets" in path for _, path in beaker.requests)

    files = archive_of(beaker)
    package = Path(olmo_rl.__file__).parent
    assert {f"lib/olmo_rl/{file.relative_to(package)}" for file in package.rglob("*.py")} <= set(files)
    assert files["lib/olmo_rl/types.py"] == (package / "types.py").read_bytes()
    assert b"torch==" in files["constraints.txt"]
    for needed in (b"ai2-olmo-core", b"vllm==", b"\nray", b"wandb"):
        assert needed in files["requirements.txt"]
    assert b"pytest" not in files["requirements.txt"]


def test_a_second_launch_gets_another_name_and_uploads_only_what_is_missing(launch, beaker):
    launch(QWEN)
    beaker.committed.clear()  # As if the upload had been cut off.
    launch(QWEN)
    launch(QWEN)
    assert len(beaker.experiments) == 3 and len(beaker.committed) == 1
    assert sum(method == "PUT" for method, _ in beaker.requests) == 2


def test_the_users_files_go_with_the_job(launch, beaker, tmp_path):
    sources = {
        "my recipe.py": "import helper\nfrom olmo_rl.recipes.laptop import tiny as recipe\n",
        "helper.py": "def later():\n    from kit.deep import thing\n",
        "kit/deep.py": "thing = 1\n",
        "checks/reward.py": "import near\ndef score(completion, ground_truth): return 1\n",
        "checks/near.py": "",
        "rows.py": "def held_out(): return []\n",
        "data $HOME.jsonl": '{"prompt": "a", "answer": 1}\n',
        "chat.jinja": "{{ messages }}",
        "unrelated.py": "PASSWORD = 1\n",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    _, messages = launch(
        *("my recipe.py", WEKA, "--data", "data $HOME.jsonl", "--data", "/weka/data/absent-here.jsonl"),
        *("--dataset.chat_template=chat.jinja", "--eval.sets.mine=rows:held_out", "--launch.packages=sympy>=1"),
        "--data_loader.rewards.verifiers.digits=checks/reward.py:score",
    )
    files = archive_of(beaker)
    carried = {Path(name).name for name in files if name.startswith("work/")} - {"olmo_rl_job.py"}
    assert carried == {Path(name).name for name in sources} - {"unrelated.py"}
    assert "near.py" in messages
    config = json.loads(files["config.json"])
    local, mounted = config["dataset"]["sources"]
    assert files[str(Path("work", local))].decode() == sources["data $HOME.jsonl"]
    assert mounted == "/weka/data/absent-here.jsonl"
    assert str(Path("work", config["data_loader"]["rewards"]["verifiers"]["digits"].removesuffix(":score"))) in files
    assert files["requirements.txt"].endswith(b"\nsympy>=1") and b"vllm" not in files["requirements.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny"], "a preempted job would start again"),
        ([QWEN, "--save-folder=/results/run"], "a preempted job would start again"),
        ([QWEN, "--save-folder=/weka/oe-adapt-default/../run"], "/weka/run is not on a Weka mount"),
        ([QWEN, "--save-folder=/weka/oe-adapt-default-2/run"], "not on a Weka mount"),
        ([QWEN, "--save-folder=/tmp/run", "--launch.preemptible=false"], "lost when the job ends"),
        (["tiny", "--launch.preemptible=false", "--launch.learners=[1,1]"], "would not share"),
        (["tiny", "--launch.preemptible=false", "--launch.retries=1"], "a retried job"),
        ([QWEN, "--launch.nodes=1", "--data_loader.engine.count=5"], "do not fit on 1 node"),
        ([QWEN, "--launch.learners=9"], "do not fit"),
        ([QWEN, "--train_module.tp_config.degree=3"], "does not divide the 4"),
        ([QWEN, "--train_module.dp_config={name: hsdp, shard_degree: 3}"], "shard_degree (3)"),
        ([QWEN, "--data_loader.engine.ray_address=127.0.0.1:1"], "starts its own Ray"),
        ([QWEN, "--trainer.callbacks.wandb.enabled"], "--launch.secrets.WANDB_API_KEY"),
        ([QWEN, "--data=/elsewhere/rows.jsonl"], "no file"),
        ([QWEN, "--model=/elsewhere/model"], "will not find /elsewhere/model"),
        ([QWEN, "--trainer.load_path=/elsewhere/step5"], "trainer.load_path"),
        ([QWEN, "--launch.clusters=ai2/a,ai2/b"], "launch.clusters"),
        ([QWEN, "--launch.weka.b=weka"], "absolute path"),
        ([QWEN, "--launch.name=a b"], "launch.name"),
        ([QWEN, "--launch.packages=--pre"], "pip requirements"),
    ],
)
def test_refusals(launch, arguments, message):
    out, err = launch(*arguments, "--dry-run", status=2)
    assert message in err and not out


@pytest.mark.parametrize("key", ["env.HF_TOKEN", "secrets.HF_TOKEN"])
def test_a_secrets_value_is_refused_and_not_repeated(launch, key):
    value = "hf_" + "x" * 34
    _, err = launch(QWEN, f"--launch.{key}={value}", "--dry-run", status=2)
    assert "beaker secret write" in err and value not in err


def test_a_job_that_is_not_preemptible_may_save_among_its_results(launch):
    (task,) = json.loads(launch("tiny", "--launch.preemptible=false", "--dry-run")[0])["tasks"]
    assert task["arguments"][-1] == "/results/runs/tiny" and task["context"]["preemptible"] is False


def test_large_local_files_are_refused(launch, monkeypatch, tmp_path):
    monkeypatch.setattr("olmo_rl.launch.bundle.MAX_BYTES", 3)
    (tmp_path / "rows.jsonl").write_text("{}\n{}\n")
    assert "Put it on a mount" in launch(QWEN, "--data=rows.jsonl", "--dry-run", status=2)[1]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--launch.workspace=ai2/other", "no workspace ai2/other"),
        ("--launch.image=ada/absent", "no image ada/absent"),
        ("--launch.secrets.WANDB_API_KEY=ADA_WANDD", "Did you mean 'ADA_WANDB'"),
    ],
)
def test_what_the_workspace_lacks_is_named(launch, beaker, argument, message):
    assert message in launch(QWEN, argument, status=2)[1]
    assert not beaker.experiments and not beaker.datasets


def test_beakers_own_failures(launch, beaker, monkeypatch, tmp_path):
    beaker.refusal = "no such cluster"
    assert "no such cluster" in launch(QWEN, status=1)[1]
    beaker.budget = ""
    assert "--launch.budget" in launch(QWEN, status=2)[1]
    config = tmp_path / "beaker.yml"
    config.write_text(json.dumps(beaker.config))
    assert "--launch.workspace" in launch(QWEN, status=2)[1]
    config.write_text(json.dumps(beaker.config | {"user_token": "old"}))
    assert "does not accept your token" in launch(QWEN, "--launch.workspace=ai2/lab", status=2)[1]
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        config.write_text(json.dumps(beaker.config | {"rpc_address": f"127.0.0.1:{silent.getsockname()[1]}"}))
        monkeypatch.setattr("olmo_rl.launch.submit.CONNECT_SECONDS", 0.2)
        assert "does not answer" in launch(QWEN, status=1)[1]
    config.unlink()
    assert "BEAKER_TOKEN" in launch(QWEN, status=2)[1]


def test_an_installed_wheel_needs_no_checkout(launch, beaker, monkeypatch, tmp_path):
    package = tmp_path / "site-packages/olmo_rl"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("# as installed")
    (package / "constraints.txt").write_text("torch==1")
    monkeypatch.setattr("olmo_rl.launch.bundle.PACKAGE", package)
    launch(QWEN)
    files = archive_of(beaker)
    assert (files["lib/olmo_rl/__init__.py"], files["constraints.txt"]) == (b"# as installed", b"torch==1")


def test_a_reward_model_needs_no_engines(launch, beaker, tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    _, err = launch("reward-model", WEKA, "--model=qwen3_0_6B", "--data=pairs.jsonl", "--launch.learners=2")
    assert "1 node(s) of 2 GPU(s), for 2 learner(s)." in err and "Each learner's GPU" in err and "engine" not in err
    assert any(name.endswith("/pairs.jsonl") for name in archive_of(beaker))


def test_a_bucket_can_be_replaced(launch):
    (task,) = json.loads(launch(QWEN, "--launch.weka={}", WEKA, "--dry-run")[0])["tasks"]
    assert [mount["mountPath"] for mount in task["datasets"]] == ["/olmo-rl", "/weka/data"]
