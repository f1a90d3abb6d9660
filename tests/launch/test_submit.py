"""The real beaker-py against a stand-in server, and the dry run against nothing."""

import io
import json
import socket
import tarfile
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import olmo_rl
from olmo_rl.cli.main import main
from olmo_rl.launch.experiment import record_launch
from olmo_rl.launch.packages import JOB_EXTRAS
from olmo_rl.launch.stacks import STACKS
from olmo_rl.recipes.catalog import load_recipe
from tests.conftest import ROOT

QWEN = "qwen3-4b-dapo-math"
WEKA = "--launch.weka.data=/weka/data"
HOME = "/weka/oe-adapt-default/olmo-rl/ada"
HOUR = 3600 * 10**9


def archive_of(beaker):
    (files,) = beaker.datasets.values()
    with tarfile.open(fileobj=io.BytesIO(files["job.tar.gz"])) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def dry_task(launch, *arguments):
    (task,) = json.loads(launch(*arguments, "--dry-run")[0])["tasks"]
    return task


def test_the_dry_run_is_what_is_submitted(launch, request, monkeypatch):
    arguments = [
        *("olmo3-7b-math", "--launch.workspace=ai2/lab", "--launch.budget=ai2/research", "--launch.priority=high"),
        *("--launch.retries=2", "--launch.image=ada/mine", "--launch.env.OMP_NUM_THREADS=4"),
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
    assert task["context"] == {"priority": "high", "minRuntime": HOUR, "autoResume": True}
    assert task["constraints"] == {"cluster": ["ai2/jupiter", "ai2/ceres"]}
    assert (task["image"], task["replicas"], task["resources"]["gpuCount"]) == ({"beaker": "ada/mine"}, 4, 8)
    assert (
        task["leaderSelection"] and task["hostNetworking"] and task["propagateFailure"] and task["propagatePreemption"]
    )
    assert {"name": "WANDB_API_KEY", "secret": "ada_wandb"} in task["envVars"]
    variables = {variable["name"]: variable.get("value") for variable in task["envVars"]}
    assert (variables["NCCL_DEBUG"], variables["OMP_NUM_THREADS"]) == ("WARN", "4")
    assert (variables["HF_HOME"], variables["OLMO_RL_ENVIRONMENTS"]) == (f"{HOME}/huggingface", f"{HOME}/environments")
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
    assert files["requirements.txt"].endswith(b"\nsympy>=1")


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
        (
            [QWEN, "--launch.clusters=[ai2/jupiter,ai2/holmes]"],
            "ai2/jupiter takes CUDA 12 and ai2/holmes takes CUDA 13",
        ),
        ([QWEN, "--launch.min_runtime=60"], "with its unit"),
        ([QWEN, "--save-folder=s3://bucket/run", "--launch.nodes=2"], "cannot be a URL"),
        ([QWEN, "--launch.timeout=0"], "above 0"),
        ([QWEN, "--launch.shared_memory=lots"], "such as 10GiB"),
        ([QWEN, "--launch.nodes=2", "--launch.hostnames=[ceres-1]"], "launch.hostnames names 1"),
        ([QWEN, "--launch.packages=torch==2.9"], "pins torch"),
        ([QWEN, "--launch.judge.gpus=2"], "judge.model, which is not set"),
        ([QWEN, "--data_loader.rewards.judge.model=Qwen/Qwen3-32B"], "has no server"),
        (["tiny", WEKA, "--eval"], "nothing to evaluate on"),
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
    assert task["arguments"][-1] == "/results/runs/tiny" and task["context"] == {
        "priority": "normal",
        "minRuntime": 8 * HOUR,
        "autoResume": False,
    }


def test_large_local_files_are_refused(launch, monkeypatch, tmp_path):
    monkeypatch.setattr("olmo_rl.launch.bundle.MAX_BYTES", 3)
    (tmp_path / "rows.jsonl").write_text("{}\n{}\n")
    assert "Put it on a mount" in launch(QWEN, "--data=rows.jsonl", "--dry-run", status=2)[1]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--launch.workspace=ai2/other", "no workspace ai2/other"),
        ("--trainer.callbacks.wandb.enabled", "beaker secret write ada_WANDB_API_KEY"),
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
    monkeypatch.setattr("olmo_rl.launch.packages.PACKAGE", package)
    launch(QWEN, "--launch.gpus=0")
    files = archive_of(beaker)
    assert (files["lib/olmo_rl/__init__.py"], files["constraints.txt"]) == (b"# as installed", b"torch==1")


def test_a_reward_model_needs_no_engines(launch, beaker, tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    _, err = launch("reward-model", WEKA, "--model=qwen3_0_6B", "--data=pairs.jsonl", "--launch.learners=2")
    assert "1 node(s) of 2 GPU(s), for 2 learner(s)." in err and "learner memory" in err and "engine" not in err
    assert any(name.endswith("/pairs.jsonl") for name in archive_of(beaker))


def test_a_python_recipes_own_objects_go_by_name(launch, beaker, tmp_path):
    recipe = """
from olmo_rl.recipes.laptop import tiny
def score(completion, ground_truth): return 1
def recipe():
    config = tiny()
    config.data_loader.rewards.verifiers["digits"] = {}
    return config
"""
    (tmp_path / "with_objects.py").write_text(recipe.format("score"))
    (tmp_path / "watch.py").write_text("from olmo_core.train.callbacks import Callback\nclass Watch(Callback): pass\n")
    launch("with_objects.py", WEKA, "--launch.gpus=0", "--trainer.callbacks.watch={_CLASS_: 'watch.py:Watch'}")
    files = archive_of(beaker)
    config = json.loads(files["config.json"])
    assert config["data_loader"]["rewards"]["verifiers"]["digits"] == "with_objects:score"
    assert str(Path("work", config["trainer"]["callbacks"]["watch"]["_CLASS_"].removesuffix(":Watch"))) in files
    (tmp_path / "with_objects.py").write_text(recipe.format("lambda completion, ground_truth: 1"))
    assert "<lambda>" in launch("with_objects.py", WEKA, "--launch.gpus=0", status=2)[1]


def test_a_bucket_can_be_replaced(launch):
    (task,) = json.loads(launch(QWEN, "--launch.weka={}", WEKA, "--dry-run")[0])["tasks"]
    assert [mount["mountPath"] for mount in task["datasets"]] == ["/olmo-rl", "/weka/data"]


@pytest.mark.parametrize(
    ("flags", "build", "torch"),
    [
        ([], "cu129", "2.13.0+cu129"),
        (["--launch.clusters=[ai2/holmes]"], "cu130", "2.13.0"),
        (["--launch.hostnames=[holmes-cs-7.example]"], "cu130", "2.13.0"),
        (["--launch.clusters=[ai2/ceres,ai2/holmes]", "--launch.cuda=12"], "cu129", "2.13.0+cu129"),
    ],
)
def test_the_stack_follows_from_the_clusters(launch, beaker, flags, build, torch):
    launch(QWEN, *flags)
    (task,), files = beaker.experiments[QWEN]["tasks"], archive_of(beaker)
    assert build in task["image"]["beaker"] and f"torch=={torch}" in files["constraints.txt"].decode().split()
    assert (b"%2Bcu129-cp38-abi3" in files["requirements.txt"]) == (build == "cu129")
    assert json.loads(files["job.json"])["torch_backend"] == ("cu129" if build == "cu129" else None)


@pytest.mark.parametrize("stack", STACKS.values(), ids=lambda stack: stack.name)
def test_the_pins_cover_the_requirements_and_keep_to_the_tested_versions(stack):
    """If this fails, run `make pins`."""
    pins, project = stack.pins(), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in JOB_EXTRAS for line in project["optional-dependencies"][extra]]
    for requirement in map(Requirement, lines):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    for requirement in map(Requirement, (ROOT / "constraints.txt").read_text().split()):
        assert requirement.name not in pins or pins[requirement.name] in requirement.specifier
    assert len(pins) > 200 and all(map(Version, pins.values()))
    assert stack.cuda == 13 or not [name for name in pins if name.endswith("cu13")]


def test_a_pin_gives_way_to_the_users_version(launch, beaker):
    launch(QWEN, "--launch.packages=[SymPy==1.13.3,tqdm]")
    pins = archive_of(beaker)["constraints.txt"]
    assert b"sympy==" not in pins and b"tqdm==" in pins


@pytest.mark.parametrize(
    ("flags", "package"),
    [
        (["--data=reasoning-gym:countdown"], b"reasoning-gym"),
        (["--data_loader.mcp_servers=[http://127.0.0.1:9/mcp]", "--data_loader.max_turns=2"], b"mcp"),
    ],
)
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_job_installs_what_its_data_and_tools_need(launch, beaker, flags, package, gpus):
    launch("tiny", WEKA, f"--launch.gpus={gpus}", *flags)
    assert package in archive_of(beaker)["requirements.txt"]


def test_a_job_with_no_extra_gets_what_only_linux_needs(launch, beaker):
    launch("tiny", WEKA, "--launch.gpus=0")
    requirements = archive_of(beaker)["requirements.txt"]
    assert b"landlock" in requirements and b"vllm" not in requirements and b"reasoning" not in requirements


def test_beakers_other_settings(launch, beaker):
    flags = ["--launch.timeout=1d12h", "--launch.shared_memory=64GiB", "--launch.hostnames=[ceres-1,ceres-2]"]
    launch(QWEN, *flags, "--launch.description=Try 2", "--launch.min_runtime=90 min", "--launch.auto_resume=false")
    spec = beaker.experiments[QWEN]
    (task,) = spec["tasks"]
    assert (spec["description"], task["timeout"], task["resources"]["sharedMemory"]) == ("Try 2", 36 * HOUR, "64GiB")
    assert task["constraints"] == {"hostname": ["ceres-1", "ceres-2"]}
    assert task["context"] == {"priority": "normal", "minRuntime": 1.5 * HOUR, "autoResume": False}
    assert "minRuntime" not in dry_task(launch, QWEN, "--launch.min_runtime=null")["context"]


def test_the_users_own_secrets_are_attached(launch, beaker):
    beaker.secrets = ["ADA_HF_TOKEN", "HF_TOKEN", "bob_BEAKER_TOKEN", "WANDB_API_KEY", "ada_OPENAI_API_KEY"]
    _, err = launch(QWEN, "--trainer.callbacks.wandb.enabled")
    (task,) = beaker.experiments[QWEN]["tasks"]
    attached = {variable["name"]: variable["secret"] for variable in task["envVars"] if "secret" in variable}
    assert attached == {"HF_TOKEN": "ADA_HF_TOKEN", "WANDB_API_KEY": "WANDB_API_KEY"} and "ADA_HF_TOKEN" in err


def test_other_settings_get_another_folder(launch):
    def folder(*flags):
        return dry_task(launch, QWEN, *flags)["arguments"][-1]

    rate, seed = "--train_module.optim.lr=2e-6", "--seed=7"
    assert len({folder(), folder(rate), folder(seed), folder(rate, seed), folder("--steps=3")}) == 5
    assert folder(rate, seed) == folder(seed, "--launch.priority=high", "--train_module.optim.lr=0.000002")
    assert folder(rate, "--eval", "aime2024", "--eval.samples=4") == folder(rate, "--doctor") == folder(rate)
    assert folder(rate, f"--save-folder=runs/{QWEN}") == folder("--seed=1") == folder()


def test_a_folder_with_another_experiment_is_refused(launch, beaker, tmp_path):
    run = tmp_path / "weka/run"
    flags = ["tiny", f"--launch.weka.data={tmp_path}/weka", "--launch.gpus=0", f"--save-folder={run}"]
    rate = "--train_module.optim.lr=0.5"
    assert main(["train", "tiny", "--steps=1", f"--save-folder={run}"]) == 0
    for record in (None, load_recipe("tiny")):
        if record:
            record_launch(record, run)
        launch(*flags, "--steps=50", "--save-every=7")
        assert "train_module.optim.lr: 0.01 -> 0.5" in launch(*flags, rate, status=2)[1]
        launch(*flags, rate, "--launch.allow_changes")
    assert len(beaker.experiments) == 4


def test_the_dry_run_shows_the_config_and_what_differs(launch):
    _, err = launch(QWEN, "--seed=7", "--dry-run")
    shown, differs = err.split("The training config:")[1].split("What differs from the recipe:\n")
    assert yaml.safe_load(shown)["data_loader"]["seed"] == 7 and differs.startswith("  data_loader.seed: 1 -> 7\n")


def test_an_evaluation_takes_one_node_and_the_recipes_sampling(launch, beaker):
    launch("olmo3-7b-math", "--eval", "aime2025", "math500")
    (task,) = beaker.experiments["olmo3-7b-math-eval"]["tasks"]
    assert task["resources"]["gpuCount"] == 8 and "replicas" not in task
    plan = json.loads(archive_of(beaker)["evaluations.json"])
    assert {"--data=allenai/aime_2025_openinstruct", "--samples=32", "--max-tokens=12288"} < {*plan["sets"]["aime2025"]}
    assert list(plan["sets"]) == ["aime2025", "math500"] and "--engine.kind=vllm" in plan["engine"]


def test_an_evaluation_reads_a_set_as_the_run_does(launch, beaker, tmp_path):
    """`convert` writes a fraction of 1 for a whole set."""
    file = tmp_path / "sums.csv"
    file.write_text("question,answer\nŽ + 1?,2\n", encoding="cp1250")
    launch(QWEN, f"--eval.sets.sums={{path: {file}, fraction: 1.0, encoding: cp1250}}", "--eval")
    assert "--encoding=cp1250" in json.loads(archive_of(beaker)["evaluations.json"])["sets"]["sums"]
