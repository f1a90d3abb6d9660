"""What a GPU run does differently. Each test runs on a GPU under `make test-gpu`, and in its CPU form otherwise."""

import functools
import logging
import re
import runpy

import pytest
import torch
from olmo_core.nn.attention import flash_attn_api
from olmo_core.train.train_module import TransformerActivationCheckpointingConfig as Checkpointing
from torch.utils.flop_counter import FlopCounterMode

from olmo_rl import metric_names
from olmo_rl.cli.main import main
from olmo_rl.engines.pool import EnginePool
from olmo_rl.errors import RunError, UsageError
from olmo_rl.learner import gpu_usage
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.core import Learner
from olmo_rl.learner.largest_pack import PackSize
from olmo_rl.learner.parallel import Ranks
from olmo_rl.learner.reference import ReferenceConfig
from olmo_rl.learner.sampler import Sampler
from olmo_rl.nn import kernel_choice, logprobs
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.hub import load_hf_config
from olmo_rl.nn.tiny import TINY_MODELS
from olmo_rl.types import Datum
from tests.conftest import ROOT
from tests.jobs import metric
from tests.learner.helpers import (
    assert_close,
    assert_near_gradients,
    assert_same,
    hf_gradients,
    hf_logprobs,
    hf_model,
    make_data,
    make_learner,
    snapshot,
    step_gradients,
    train,
)
from tests.nn import flash_on_cpu
from tests.nn.test_heads import PeakBytes

ON_GPU = torch.cuda.is_available()
DENSE_MODELS = [name for name in TINY_MODELS if "moe" not in name]  # Rounding can change a token's experts.
BUDGET = {"compile_model": True, "ac_config": Checkpointing("budget", activation_memory_budget=0.5)}


@pytest.fixture(autouse=True)
def flash_kernels():
    flash_on_cpu.install()
    kernel_choice._attention_fault.cache_clear()
    with torch._functorch.config.patch(activation_memory_budget=1.0):
        yield


def anywhere(test):
    return pytest.mark.gpu(or_cpu=True)(test)


def flash_learner(name="tiny", lora=None, **settings):
    """On a GPU it has the kernel that a job would choose there."""
    return make_learner(name, lora, precision="bfloat16", **{"attention": "auto" if ON_GPU else "torch", **settings})


def check_against_transformers(learner, name):
    data = make_data(2, 3, longest=60)
    result = learner.forward_backward(data, "cross_entropy")
    with torch.no_grad():
        assert_close(result.logprobs, hf_logprobs(hf_model(name), data), 0.02)
    assert_near_gradients(step_gradients(learner)[0], hf_gradients(name, data))


@anywhere
@pytest.mark.parametrize("name", DENSE_MODELS if ON_GPU else ["tiny", "tiny-gemma3"])
@pytest.mark.parametrize("settings", [{}, {"shared_prefix": False, "ac_config": Checkpointing()}])
def test_the_kernel_that_a_job_chooses_matches_transformers(name, settings):
    learner = flash_learner(name, pack_tokens=300, **settings)
    assert learner.model.kernel != "blocks"
    check_against_transformers(learner, name)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["torch", "flash_2", "flash_3", "flash_4"])
def test_each_kernel_that_passes_its_trial_matches_transformers(kernel):
    try:
        learner = flash_learner("tiny-olmo3", attention=kernel)
    except UsageError as error:
        assert kernel != "torch", error
        pytest.skip(str(error))
    check_against_transformers(learner, "tiny-olmo3")


class Broken:
    """flash-attn 2, as it looks beside another package or on a GPU that it was not built for."""

    def __init__(self, fault):
        self.fault = fault

    def flash_attn_varlen_func(self, q, k, v, *bounds, window_size, softmax_scale, **_):
        if self.fault == "forward":
            raise AttributeError("no flash_attn_varlen_func")
        window = (-1, 0) if self.fault == "window" else window_size
        out = flash_on_cpu.flash_rule(q, k, v, *bounds, window, softmax_scale)
        if self.fault == "backward":
            out.register_hook(self.fail)
        return out

    def fail(self, _):
        raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("fault", "reason"), [("forward", "AttributeError"), ("backward", "no kernel image"), ("window", "are wrong")]
)
def test_a_kernel_that_imports_and_does_not_work_is_passed_over_or_refused(fault, reason, monkeypatch, caplog):
    model, cpu = architecture_of(load_hf_config("tiny")), torch.device("cpu")
    monkeypatch.setattr(flash_attn_api, "flash_attn_2", Broken(fault))
    with caplog.at_level(logging.INFO, "olmo_rl"):
        assert kernel_choice.choose_kernel("auto", model, cpu, flash=True) == "torch"
    assert "Attention kernel: torch. flash_2 does not work" in caplog.text and reason in caplog.text
    with pytest.raises(UsageError, match=f"flash_2 does not work here.*{reason}"):
        kernel_choice.choose_kernel("flash_2", model, cpu, flash=True)


def test_a_package_that_works_is_preferred_and_float32_has_no_flash(monkeypatch):
    model, cpu = architecture_of(load_hf_config("tiny")), torch.device("cpu")
    monkeypatch.setattr(flash_attn_api, "flash_attn_2", Broken(None))
    assert kernel_choice.choose_kernel("auto", model, cpu, flash=True) == "flash_2"
    assert not kernel_choice.fused_norm_works(64, cpu)
    assert make_learner().model.kernel == "blocks"
    with pytest.raises(UsageError, match="no float32"):
        make_learner(attention="torch")


def few_shot_data(replies=12):
    prompt = list(range(200))
    sequences = [[*prompt, reply, 7, 8] for reply in range(replies)]
    return [Datum(tokens, {"target_tokens": tokens, "weights": [0.1] * 203}, 200) for tokens in sequences]


@anywhere
def test_a_shared_prefix_keeps_its_keys_once_and_the_kernel_runs_once():
    learner = flash_learner(attention="torch")
    [work] = learner.policy.passes(learner.policy.read(few_shot_data(), 1.0), learner.packing)
    flash_on_cpu.CALLS.clear()
    with PeakBytes(lambda tensor: tensor.ndim == 3 and len(tensor) == 12 * 203) as copies:
        output = learner.policy.run(work, 1.0)
    assert copies.peak > 0 and not copies.alive
    output.values.sum().backward()
    assert ON_GPU or flash_on_cpu.CALLS == [12 * 203] * 2


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("aot_eager_decomp_partition", marks=pytest.mark.full),
        pytest.param("inductor", marks=pytest.mark.gpu),
    ],
)
def test_under_a_budget_one_graph_serves_every_pack_and_repeats_no_attention(backend, monkeypatch):
    """The CPU form stops where the compiler would generate kernels."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    learner = flash_learner(attention="torch", **BUDGET)
    if not ON_GPU:
        learner.model.compile_blocks(backend)
        learner.model.lm_head.settings = logprobs.HeadSettings(compiled=True)
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    learner.try_largest_pack()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    flash_on_cpu.CALLS.clear()
    check_against_transformers(learner, "tiny")
    assert ON_GPU or len(flash_on_cpu.CALLS) == 2
    learner.forward_backward(few_shot_data(), "cross_entropy")
    assert graphs == torch._dynamo.utils.counters["stats"]["unique_graphs"] == 3  # A block, and the head's two.


@anywhere
@pytest.mark.parametrize("lora", [None, LoraConfig(4)])
def test_a_float32_head_is_not_rounded_in_the_learner_or_the_engine(lora):
    def gaps_between_logits(float32_head):
        """Two log-probs of one row differ as their logits do."""
        learner = LearnerConfig(precision="bfloat16").build(ModelConfig("tiny", lora, float32_head=float32_head))
        assert getattr(learner.model_config.engine_config(), "head_dtype", None) == (
            "float32" if float32_head else None
        )
        learned = torch.cat(learner.forward([Datum([5], {"target_tokens": [token]}) for token in range(260)]))
        [drawn] = Sampler(learner).sample([[5]], max_tokens=1, samples=64)
        sampled = torch.tensor([completion.logprobs[0] for completion in drawn])
        assert_close(sampled, learned[[completion.tokens[0] for completion in drawn]], 0.01)
        return [values - values[0] for values in (learned, sampled)]

    def share_on_grid(gaps):
        return ((gaps * 2**13 - (gaps * 2**13).round()).abs() < 0.02).float().mean()

    assert all(share_on_grid(gaps) > 0.5 for gaps in gaps_between_logits(False)) or lora
    assert all(share_on_grid(gaps) < 0.25 for gaps in gaps_between_logits(True))


@anywhere
def test_what_never_changes_is_stored_in_the_compute_precision():
    learner = train(make_learner(lora=LoraConfig(4), precision="bfloat16"))
    for name, parameter in learner.policy.parameters.items():
        assert parameter.dtype == (torch.float32 if "lora_" in name else torch.bfloat16)
    assert learner.model.lm_head.w_out.weight is learner.model.embeddings.weight
    assert snapshot(learner)["lm_head.weight"].dtype == torch.float32

    full = make_learner(precision="bfloat16")
    frozen, moving = ReferenceConfig().build(full), ReferenceConfig(update_every=1).build(full)
    assert {tensor.dtype for tensor in frozen.state_dict().values()} == {torch.bfloat16}
    assert {tensor.dtype for tensor in moving.state_dict().values()} == {torch.float32}
    assert_same(frozen.forward(make_data()), full.forward(make_data()))


@pytest.mark.parametrize(("pack_tokens", "longest"), [(1, 0), (7, 3), (100, 0), (100, 250), (100, 5000), (14336, 0)])
@pytest.mark.parametrize("share", [True, False])
def test_the_largest_pack_reaches_the_planners_limits(pack_tokens, longest, share):
    size = PackSize.largest(LearnerConfig(pack_tokens=pack_tokens, shared_prefix=share), longest)
    pack = size.pack(1)
    keys = sum(len(path) for _, path in pack.segments)
    assert len(pack.tokens) == len(set(pack.target_row_array)) == size.rows == max(pack_tokens, longest)
    assert keys <= size.keys and (pack_tokens < 100 or keys > 0.65 * size.keys)


@anywhere
def test_trying_the_largest_pack_changes_no_bit_and_explains_a_lack_of_memory(monkeypatch):
    tried, untried = make_learner(deterministic=True, pack_tokens=64), make_learner(deterministic=True)
    tried.try_largest_pack(100)
    assert len(tried.optim.state) == len(tried.policy.parameters)
    assert_same(snapshot(train(tried)), snapshot(train(untried)))

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(logprobs, "_logits", full)
    with pytest.raises(RunError, match="A pack of 100 tokens does not fit.*pack_tokens"):
        tried.try_largest_pack(100)


@anywhere
def test_mfu_counts_the_products_that_torch_counts(monkeypatch):
    learner, tokens = flash_learner(attention="torch"), list(range(50))
    with FlopCounterMode(display=False) as counter:
        learner.forward_backward([Datum(tokens, {"target_tokens": tokens, "weights": [1] * 50})], "cross_entropy")
    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    attention = 2 * 12 * (50 * 51 // 2) * 4 * 32
    assert learner.ranks.flops == products + attention
    if not ON_GPU:
        monkeypatch.setattr(gpu_usage, "read_gpu", lambda _: gpu_usage.GpuReading("NVIDIA H200", 2**37, 2**35, 0))
    metrics = gpu_usage.take_gpu_metrics(learner.ranks, seconds=2.0)
    assert 0 < metrics[metric_names.GPU_PEAK_SHARE] < 1 and learner.ranks.flops == 0
    if not ON_GPU:
        assert metrics[metric_names.GPU_PEAK_GIB] == 32
        assert metrics[metric_names.MFU] == pytest.approx((products + attention) / (2 * 989.5e12))


@anywhere
def test_a_run_tries_its_largest_pack_before_engines_start_and_logs_its_peak(tmp_path, monkeypatch):
    events, build, attempt, start = [], Ranks.__init__, Learner.try_largest_pack, EnginePool.start
    if not ON_GPU:
        monkeypatch.setattr(
            Ranks, "__init__", lambda self, config: build(self, config) or setattr(self, "on_gpu", True)
        )
        monkeypatch.setattr(gpu_usage, "read_gpu", lambda _: gpu_usage.GpuReading("NVIDIA L4", 2**35, 2**33, 0))
    monkeypatch.setattr(Learner, "try_largest_pack", lambda self, n: events.append(n) or attempt(self, n))
    monkeypatch.setattr(EnginePool, "start", lambda self: events.append("engines") or start(self))
    flags = ["--steps=1", "--max-tokens=8", "--dataset.max_prompt_tokens=100", "--train_module.pack_tokens=64"]
    assert not main(["train", "tiny", f"--save-folder={tmp_path}/run", *flags])
    assert events == [108, "engines"]
    assert 0 < metric(tmp_path / "run", metric_names.GPU_PEAK_SHARE)[0] < 1


def test_the_speed_report_runs(capsys):
    runpy.run_path(str(ROOT / "scripts" / "bench" / "gpu.py"))["main"](["--model=tiny", "--length=32"])
    assert re.search(r"[\d,]+ trained tokens a second, MFU", capsys.readouterr().out)
