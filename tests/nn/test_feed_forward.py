import pytest
from olmo_core.nn.feed_forward import FeedForward
from torch.utils.flop_counter import FlopCounterMode

from olmo_rl.nn.config import LoraConfig
from tests.learner.helpers import make_data, make_learner
from tests.nn.test_heads import PeakBytes


def cost(lora, lean):
    learner, data = make_learner(lora=lora), make_data()
    if not lean:
        for block in learner.model.blocks.values():
            block.feed_forward.__class__ = FeedForward
    wide = learner.policy.hf_config.intermediate_size
    with FlopCounterMode(display=False) as flops:
        learner.forward_backward(data, "cross_entropy")
    with PeakBytes(lambda tensor: tensor.ndim == 3 and tensor.shape[-1] == wide) as memory:
        learner.forward_backward(data, "cross_entropy")
    return flops.get_total_flops(), memory.peak


@pytest.mark.parametrize(("lora", "extra"), [(None, 0), (LoraConfig(1), 0.01)])
def test_it_holds_less_than_the_stock_layer_and_repeats_no_product_with_its_weights(lora, extra):
    (flops, memory), (stock_flops, stock_memory) = cost(lora, lean=True), cost(lora, lean=False)
    assert stock_flops <= flops <= stock_flops * (1 + extra)
    assert memory < stock_memory
