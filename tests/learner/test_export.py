import pytest
import torch
from peft import LoraConfig as PeftConfig
from peft import PeftModel

from olmo_rl.errors import UsageError
from olmo_rl.learner.export import export_checkpoint
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.hub import model_folder
from tests.learner.helpers import assert_close, hf_logprobs, hf_model, make_data, make_learner, step_gradients, train

DATA = make_data()


@pytest.mark.parametrize("name", ["tiny", "tiny-qwen2"])
def test_a_checkpoint_exports_to_the_same_logprobs(name, tmp_path):
    learner = train(make_learner(name))
    learner.save_state(tmp_path / "step2")
    export_checkpoint(learner.model_config, tmp_path / "step2", tmp_path / "out")
    exported = hf_model(tmp_path / "out")
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == (name == "tiny")
    assert_close(learner.forward(DATA), hf_logprobs(exported, DATA))
    with pytest.raises(UsageError, match="was not saved from"):
        export_checkpoint(ModelConfig(name, LoraConfig()), tmp_path / "step2", tmp_path / "other")
    with pytest.raises(UsageError, match="started from"):
        export_checkpoint(learner.model_config, tmp_path / "step2", model_folder(name))


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("name", "lora"),
    [("tiny", LoraConfig(4, 8)), ("tiny-qwen2", LoraConfig(4)), ("tiny", LoraConfig(2, mlp=False, unembedding=False))],
)
def test_an_adapter_gives_the_same_logits_and_gradients_in_peft_and_merged(name, lora, tmp_path):
    learner = train(make_learner(name, lora))
    state = learner.state_dict()
    assert state["model"].keys() == state["optim"]["state"].keys() and len(learner.optim.state) == len(state["model"])
    assert all(".lora_" in key for key in state["model"])
    learner.save_state(tmp_path / "step2")
    export_checkpoint(learner.model_config, tmp_path / "step2", tmp_path / "adapter")
    export_checkpoint(learner.model_config, tmp_path / "step2", tmp_path / "merged", merge=True)
    assert ("lm_head" in PeftConfig.from_pretrained(tmp_path / "adapter").target_modules) == lora.unembedding
    with pytest.raises(UsageError, match="--merge"):
        model_folder(str(tmp_path / "adapter"))

    adapted = PeftModel.from_pretrained(hf_model(name), tmp_path / "adapter", is_trainable=True)
    tokens = torch.tensor([DATA[0].model_input])
    logits = learner.model(tokens).cpu()
    assert (logits - hf_model(name)(tokens).logits).abs().max() > 0.01
    assert_close(adapted(tokens).logits, logits)
    assert_close(hf_model(tmp_path / "merged")(tokens).logits, logits)

    for datum, logprobs in zip(DATA, hf_logprobs(adapted, DATA), strict=True):
        (-logprobs @ torch.tensor(datum.loss_fn_inputs["weights"])).backward()
    expected = {
        key.removeprefix("base_model.model.").removesuffix(".default.weight").lower(): parameter.grad
        for key, parameter in adapted.named_parameters()
        if parameter.requires_grad
    }
    learner.forward_backward(DATA, "cross_entropy")
    assert_close(step_gradients(learner)[0], expected)
