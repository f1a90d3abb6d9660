from hypothesis import given
from hypothesis import strategies as st

from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.placement import plan_gpus


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(0, 8)), min_size=1), st.integers(2, 12), st.integers(1, 4))
def test_no_gpu_is_given_twice_and_all_that_fits_is_placed(nodes, count, each):
    gpus, learners = zip(*nodes, strict=True)
    plan = plan_gpus(EngineConfig(kind="vllm", count=count, tensor_parallel=each), gpus, learners)
    spare = [have - used for have, used in nodes]
    assert (plan is not None) == (min(spare) >= 0 and sum(free // each for free in spare) >= count)
    if plan is not None:
        given_out = {(place.node, gpu) for place in plan.places for gpu in place.gpus}
        assert len(given_out) == plan.engine_gpus == count * each
        assert all(learners[node] <= gpu < gpus[node] for node, gpu in given_out)
