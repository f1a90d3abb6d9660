import dataclasses
import gc
import math
import sys

import numpy as np
import pytest
import torch
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.optim import LionConfig, MuonConfig, SkipStepAdamWConfig
from olmo_core.train import train_module as upstream

from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.tiny import TINY_MODELS
from olmo_rl.types import Datum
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


def with_inputs(datum, **inputs):
    return dataclasses.replace(datum, loss_fn_inputs={**datum.loss_fn_inputs, **inputs})


@pytest.mark.parametrize("name", TINY_MODELS)
def test_logprobs_and_gradients_match_transformers(name):
    data = make_data()[::-1]
    with torch.no_grad():
        logprobs = hf_logprobs(hf_model(name), data, 0.7)
    losses = [-float(lp @ torch.tensor(d.loss_fn_inputs["weights"])) for lp, d in zip(logprobs, data, strict=True)]
    gradients = hf_gradients(name, data, 0.7)
    checkpointing = upstream.TransformerActivationCheckpointingConfig()
    for settings in [{}, {"shared_prefix": False, "pack_tokens": 90, "ac_config": checkpointing}]:
        learner = make_learner(name, **settings)
        result = learner.forward_backward(data, "cross_entropy", temperature=0.7)
        assert_close(result.logprobs, logprobs)
        assert [result.loss, *result.losses] == pytest.approx([sum(losses), *losses], abs=1e-5)
        assert_close(step_gradients(learner)[0], gradients)


def test_bfloat16_keeps_one_rounded_copy_of_each_activation():
    learner, kept = make_learner(precision="bfloat16"), {}

    def keep(tensor):
        if tensor.dtype == torch.bfloat16:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        learner.forward_backward(make_data()[:1], "cross_entropy")
    values = [tuple(tensor.flatten().tolist()) for tensor in kept.values()]
    assert len(set(values)) == len(values) > 10


def test_bfloat16_computes_on_float32_master_weights():
    learner, data = make_learner(precision="bfloat16"), make_data()
    before = snapshot(learner)
    learner.optim_step(lr=1e-6)
    learner.forward_backward(data, "cross_entropy")
    assert_near_gradients(step_gradients(learner)[0], hf_gradients("tiny", data))
    for name, tensor in snapshot(learner).items():
        assert (tensor != before[name]).float().mean() > 0.9


def test_steps_match_torchs_adamw_with_tinkers_defaults_and_clipping():
    learner, reference = make_learner(max_grad_norm=0.01), hf_model("tiny")
    optim = torch.optim.AdamW(reference.parameters(), lr=1e-4, betas=(0.9, 0.95), eps=1e-12, weight_decay=0)
    assert learner.optim.defaults["fused"]
    for seed in range(3):
        data = make_data(seed=seed)
        learner.forward_backward(data, "cross_entropy")
        optim.zero_grad()
        for datum, logprobs in zip(data, hf_logprobs(reference, data), strict=True):
            (-logprobs @ torch.tensor(datum.loss_fn_inputs["weights"])).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        optim.step()
        assert learner.optim_step().grad_norm == pytest.approx(float(norm), rel=1e-4)
    assert_close(snapshot(learner), dict(reference.named_parameters()), 2e-5)


def test_a_token_mean_does_not_depend_on_the_micro_batches():
    """One token of loss 4 and three of loss 0 have a mean of 1."""

    def given(logprobs, entropy, inputs):
        return (inputs["loss"] + logprobs - logprobs.detach()) / 4, {}

    data = [
        Datum([5], {"target_tokens": [6], "loss": [4]}),
        Datum([7, 8, 9], {"target_tokens": [8, 9, 1], "loss": [0, 0, 0]}),
    ]
    together, apart = make_learner(), make_learner(pack_tokens=1)
    assert together.forward_backward(data, given).loss == pytest.approx(1)
    assert apart.forward_backward(data, given).loss == pytest.approx(1)
    assert_close(step_gradients(together)[0], step_gradients(apart)[0])


def test_an_id_that_is_both_pad_and_eos_is_an_ordinary_token():
    tokens = [5, 256, 6, 7, 8, 256]
    data = [Datum(tokens[:-1], {"target_tokens": tokens[1:], "weights": [1.0] * 5}, first_target=2, id="a")]
    learner, reference = make_learner(), hf_model("tiny")
    labels = torch.tensor([[-100, -100, -100, 7, 8, 256]])
    expected = 3 * reference(torch.tensor([tokens]), labels=labels).loss.item()
    assert learner.forward_backward(data, "cross_entropy").loss == pytest.approx(expected)
    assert learner.optim_step().visits[0].tokens == 3


@pytest.mark.parametrize("pack_tokens", [60, 2048])
def test_a_custom_loss_may_couple_samples(pack_tokens):
    def loss_fn(data, logprobs):
        means = torch.stack([values.mean() for values in logprobs[:-1]])
        return means.logsumexp(0) * means[0].tanh(), {"first": means[0], "count": len(data)}

    learner, reference, data = make_learner(pack_tokens=pack_tokens), hf_model("tiny"), make_data()
    result = learner.forward_backward_custom(data, loss_fn)
    loss, metrics = loss_fn(data, hf_logprobs(reference, data))
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), abs=1e-5)
    assert result.metrics == pytest.approx({"first": metrics["first"].item(), "count": 9})
    assert_close(step_gradients(learner)[0], {name: value.grad for name, value in reference.named_parameters()})
    with pytest.raises(UsageError, match="computed with torch"):
        learner.forward_backward_custom(data, lambda data, logprobs: (torch.tensor(1.0), {}))


def test_any_split_gives_the_same_bits_in_deterministic_mode():
    data, gradients = make_data(), []
    for cuts in ([0, 9], [0, 2, 3, 9]):
        learner = make_learner(deterministic=True)
        for start, end in zip(cuts, cuts[1:], strict=False):
            learner.forward_backward(data[start:end], "cross_entropy")
        gradients.append(step_gradients(learner)[0])
    assert_same(*gradients)


def test_a_step_with_no_gradient_changes_nothing():
    learner = train(make_learner())
    before = snapshot(learner)
    assert learner.forward([]) == [] and learner.forward_backward([], "ppo").loss == 0
    step = learner.optim_step()
    assert (step.grad_norm, step.skipped, step.visits) == (0, False, [])
    assert_same(snapshot(learner), before)


@pytest.mark.parametrize("fault", ["loss", "slope", "backward"])
def test_a_non_finite_step_is_skipped_and_its_samples_named(fault):
    def loss_fn(logprobs, entropy, inputs):
        # At 0 the square root is finite, and its slope is not.
        return (logprobs - logprobs.detach() + inputs["weights"].abs()).sqrt(), {}

    learner, data = train(make_learner()), make_data()
    if fault == "backward":
        hook = learner.model.embeddings.weight.register_hook(lambda gradient: gradient * math.inf)
    else:
        data[4] = with_inputs(data[4], weights=[math.nan if fault == "loss" else 0.0] * len(data[4].model_input))
    learner.forward_backward(data, loss_fn)
    step = learner.optim_step()
    assert step.skipped and not step.visits
    assert step.culprits == ([datum.id for datum in data] if fault == "backward" else ["1.1"])
    if fault == "backward":
        hook.remove()
    assert_same(snapshot(train(learner, first=2)), snapshot(train(make_learner(), steps=4)))


@pytest.mark.parametrize(
    ("datum", "message"),
    [
        (Datum([], {"target_tokens": [], "weights": []}), "non-empty"),
        (Datum("ab", {"target_tokens": [1, 2], "weights": [1, 1]}), "integer token ids"),
        (Datum([1.5, 2], {"target_tokens": [1, 2], "weights": [1, 1]}), "integer token ids"),
        (Datum([[1], [2, 3]], {"target_tokens": [1, 2], "weights": [1, 1]}), "flat"),
        (Datum([1, 260], {"target_tokens": [1, 2], "weights": [1, 1]}, id="x"), r"\('x'\).*holds 260"),
        (Datum([1, 2], {"target_tokens": [-100, 2], "weights": [1, 1]}), "holds -100"),
        (Datum([1, 2], {"target_tokens": [1, 2], "weights": [1]}), "weights has 1 values"),
        (Datum([1, 2], {"target_tokens": [1, 2], "weights": [1, None]}), "numbers"),
        (Datum([1, 2], {"target_tokens": [1, 2]}), "lacks 'weights'"),
        (Datum([1, 2], {"target_tokens": [1, 2], "weights": [1, 1], "mask": [1, 1]}), "datum 0 lacks"),
        (Datum([1, 2], {"target_tokens": [1, 2], "weights": [1, 1]}, first_target=2), "first_target"),
        ({"model_input": [1]}, "must be a Datum"),
    ],
)
def test_a_malformed_datum_is_refused_before_any_gradient(datum, message):
    learner = make_learner(pack_tokens=1)
    with pytest.raises(UsageError, match=f"Datum 9.*{message}"):
        learner.forward_backward([*make_data(), datum], "cross_entropy")
    assert all(parameter.grad is None for parameter in learner.model.parameters())


def test_arrays_and_tensors_are_accepted_and_copied():
    [datum] = make_data(1, 1)
    weights = np.array(datum.loss_fn_inputs["weights"], np.float32)

    def loss_fn(logprobs, entropy, inputs):
        terms = -logprobs * inputs["weights"]
        weights[:] = math.nan  # The caller reuses its buffer before the backward pass.
        return terms, {}

    learner = make_learner()
    arrays = dataclasses.replace(with_inputs(datum, weights=weights), model_input=torch.tensor(datum.model_input))
    learner.forward_backward([arrays], loss_fn)
    assert_close(step_gradients(learner)[0], hf_gradients("tiny", [datum]))


def test_memory_is_flat_over_200_calls():
    def tensor_bytes():
        return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor)

    learner, data, sizes = make_learner(), make_data(1, 2, longest=5), []
    gc.collect()
    gc.disable()  # A batch must be freed when its call ends, not by a later collection.
    try:
        for call in range(200):
            if call % 2:
                learner.forward_backward(data, "cross_entropy")
            else:
                learner.forward_backward_custom(data, lambda data, logprobs: (logprobs[0].sum(), {}))
            if call % 10 == 9:
                learner.optim_step()
            if call in (19, 199):
                sizes.append(tensor_bytes())
    finally:
        gc.enable()
    assert sizes[1] == sizes[0]


@pytest.mark.parametrize("settings", [{}, {"lora": LoraConfig(4)}, {"optim": LionConfig()}])
@pytest.mark.parametrize("saved_at", [0, 2])
def test_saving_and_loading_change_no_bit(settings, saved_at, tmp_path):
    expected = snapshot(train(make_learner(**settings), steps=4))
    saver = train(make_learner(**settings), steps=saved_at)
    saver.save_state(tmp_path)
    loader = train(make_learner(**settings), steps=saved_at == 0, first=9)
    loader.load_state(tmp_path)
    for learner in (saver, loader):
        assert_same(snapshot(train(learner, steps=4 - saved_at, first=saved_at)), expected)
    assert loader.model.lm_head.w_out.weight is loader.model.embeddings.weight


def test_the_wrong_folder_or_setting_is_refused(tmp_path):
    learner = make_learner()
    with pytest.raises(UsageError, match="not a whole checkpoint"):
        learner.load_state(tmp_path)
    learner.save_state(tmp_path)
    with pytest.raises(UsageError, match="already holds"):
        learner.save_state(tmp_path)
    with pytest.raises(UsageError, match="another model"):
        make_learner("tiny-llama").load_state(tmp_path)
    with pytest.raises(UsageError, match="no setting 'learning_rate'"):
        learner.optim_step(learning_rate=1.0)
    with pytest.raises(UsageError, match="lr"):
        learner.optim_step(lr=math.nan)
    with pytest.raises(UsageError, match="temperature"):
        learner.forward(make_data(), temperature=0)
    with pytest.raises(UsageError, match="does not divide the 1 learner"):
        make_learner(tp_config=upstream.TransformerTensorParallelConfig(2))


DDP = upstream.TransformerDataParallelConfig(DataParallelType.ddp, param_dtype=DType.bfloat16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pp_config": upstream.TransformerPipelineParallelConfig(2)}, "Pipeline parallelism"),
        ({"cp_config": upstream.TransformerContextParallelConfig.zig_zag(2)}, "Ulysses style only"),
        ({"dp_config": DDP, "tp_config": upstream.TransformerTensorParallelConfig(2)}, "DDP"),
        ({"dp_config": DDP, "precision": "float32"}, "set only one"),
        ({"ac_config": upstream.TransformerActivationCheckpointingConfig("budget")}, "compile_model"),
        ({"optim": SkipStepAdamWConfig()}, "SkipStepAdamWConfig"),
        ({"pack_tokens": 0}, "pack_tokens"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
    ],
)
def test_what_is_not_supported_is_refused_in_the_config(settings, message):
    with pytest.raises(UsageError, match=message):
        LearnerConfig(**settings).validate()


def test_an_optimizer_whose_package_is_missing_is_a_mistake(monkeypatch):
    monkeypatch.setitem(sys.modules, "dion", None)
    with pytest.raises(UsageError, match=r"MuonConfig.*pip install"):
        LearnerConfig(optim=MuonConfig()).validate()


def test_a_saved_state_records_its_precision_and_its_checksums(tmp_path, caplog):
    make_learner(precision="bfloat16").save_state(tmp_path)
    make_learner().load_state(tmp_path)
    assert "was trained in bfloat16, and this learner computes in float32" in caplog.text
    file = next(tmp_path.glob("model_and_optim/*.distcp"))
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(UsageError, match="is damaged"):
        make_learner().load_state(tmp_path)
