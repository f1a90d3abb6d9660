"""OLMo-core's own callbacks in our runs, and our checkpoints in its own train module."""

import http.server
import inspect
import json
import threading

import pytest
import torch
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, callbacks
from olmo_core.train.checkpoint import Checkpointer
from olmo_core.train.train_module import TransformerTrainModuleConfig
from safetensors.torch import load_file

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.recipes.laptop import tiny
from olmo_rl.run.start import start_run
from tests.jobs import mishap, train_tiny
from tests.learner.helpers import assert_close, make_learner
from tests.nn.test_native import LAYOUTS, TOKENS

REFUSED = {
    "BatchSizeSchedulerCallback": lambda: callbacks.BatchSizeSchedulerCallback([8], [Duration.steps(0)]),
    "SequenceLengthSchedulerCallback": callbacks.SequenceLengthSchedulerCallback,
    "GAPMonitorCallback": callbacks.GAPMonitorCallback,
    "ModelMergeCallback": lambda: callbacks.ModelMergeCallback(merge_step=1, merge_last_n_steps=1, enabled=True),
    "EvaluatorCallback": callbacks.EvaluatorCallback,
}
NEED_A_GPU = ("NvidiaProfilerCallback", "TorchMemoryHistoryCallback", "GPUMemoryMonitorCallback")
ALWAYS_THERE = ("CheckpointerCallback", "ConsoleLoggerCallback", "GarbageCollectorCallback", "SpeedMonitorCallback")
SEND_METRICS_AWAY = ("BeakerCallback", "CometCallback", "WandBCallback")
"""They read only the metrics and the Trainer's progress."""


def working(folder):
    return [
        callbacks.CheckpointReadyNotifierCallback(str(folder / "inbox"), "run", "line"),
        callbacks.ConfigSaverCallback(),
        callbacks.HFConverterCallback(validate=True, max_sequence_length=99, tokenizer_id="tiny"),
        callbacks.ListCheckpointerCallback(save_steps=[1]),
        callbacks.MetricSaverCallback(),
        callbacks.MonkeyPatcherCallback(),
        callbacks.ProfilerCallback(skip_first=9),
        callbacks.StabilityMonitorCallback(),
    ]


def test_every_stock_callback_is_accounted_for(tmp_path):
    stock = {name for name, kind in inspect.getmembers(callbacks, inspect.isclass) if name.endswith("Callback")}
    tried = [type(callback).__name__ for callback in working(tmp_path)]
    tried.append("SlackNotifierCallback")
    assert stock - {"Callback"} == {*tried, *REFUSED, *NEED_A_GPU, *ALWAYS_THERE, *SEND_METRICS_AWAY}


@pytest.mark.parametrize("name", REFUSED)
def test_a_callback_that_cannot_work_is_refused_before_the_model_loads(name):
    config = tiny()
    config.trainer.callbacks["mine"] = REFUSED[name]()
    with pytest.raises(UsageError, match=f"'mine', a {name}"):
        config.validate()


@pytest.mark.parametrize(
    ("flags", "status", "last"),
    [
        ([], 0, "Run completed successfully"),
        pytest.param([mishap("SIGTERM", "post_step", 1)], 143, "Run canceled", marks=pytest.mark.full),
        pytest.param([mishap("raise", "post_step", 1)], 1, "Run failed with error:", marks=pytest.mark.full),
    ],
)
def test_slack_hears_how_a_run_ends(tmp_path, flags, status, last):
    heard = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"].splitlines()[0])
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        slack = {"_CLASS_": "olmo_core.train.callbacks.SlackNotifierCallback", "notifications": "all"}
        slack["webhook_url"] = f"http://127.0.0.1:{server.server_port}"
        job = train_tiny(tmp_path / "run", "--steps=2", f"--trainer.callbacks.slack={json.dumps(slack)}", *flags)
        assert job.wait() == [status], job.output()
        server.shutdown()
    endings = [line for line in heard if "checkpoint" not in line and "epoch" not in line]
    assert endings == ["Run started", last]


@pytest.mark.parametrize("layout", [pytest.param("olmo3", marks=pytest.mark.full), "qwen3"])
def test_a_transformer_config_trains_with_stock_callbacks_and_loads_back_into_olmo_core(tmp_path, monkeypatch, layout):
    from torch.distributed.device_mesh import DeviceMesh

    monkeypatch.setattr(DeviceMesh, "__getitem__", DeviceMesh.__getitem__)  # Undoes MonkeyPatcherCallback.
    config, run = tiny(), tmp_path / "run"
    config.model = LAYOUTS[layout]
    config.train_module.precision = "float32"
    config.trainer = config.trainer.replace(save_folder=str(run), max_duration=Duration.steps(2))
    del config.trainer.callbacks["checkpointer"]
    config.trainer.callbacks |= {type(callback).__name__: callback for callback in working(tmp_path)}
    trainer = start_run(config)
    ours = trainer.train_module.learner

    assert len(list((tmp_path / "inbox" / "run").iterdir())) == 2
    assert metric_names.REWARD in json.loads((run / "metrics.json").read_text())
    assert len(trainer.callbacks["StabilityMonitorCallback"].state_dict()["grad_norm_history"]) == 2
    assert json.loads((run / "step2-hf" / "config.json").read_text())["max_position_embeddings"] == 99
    assert load_file(run / "step2-hf" / "model.safetensors")["model.norm.weight"].dtype == torch.bfloat16
    for callback in (
        callbacks.GAPMonitorCallback(),
        *([] if torch.cuda.is_available() else [callbacks.NvidiaProfilerCallback()]),
    ):
        with pytest.raises(UsageError, match="'late'"):
            trainer.add_callback("late", callback)

    stock = TransformerTrainModuleConfig(rank_microbatch_size=64, max_sequence_length=64, optim=AdamWConfig()).build(
        LAYOUTS[layout].build(init_device="meta"), device=torch.device("cpu")
    )
    Checkpointer(work_dir=tmp_path).load(run / "step2", stock, load_trainer_state=False)
    assert_close(stock.model(TOKENS), ours.model(TOKENS).cpu(), 2e-5)
    moments = stock.optim.state[stock.model.embeddings.weight]["exp_avg"]
    assert moments.any() and moments.equal(ours.optim.state[ours.model.embeddings.weight]["exp_avg"].cpu())
    # A checkpoint of ours is a model too, with its export or without.
    for name in (run, run / "step1"):
        same = torch.equal(make_learner(str(name)).model(TOKENS), ours.model(TOKENS))
        assert same == (name == run)
