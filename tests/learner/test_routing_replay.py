"""The engine's experts reach the learner, through partial completions, turns and files."""

import dataclasses

import numpy as np
import pytest
import torch

from olmo_rl import metric_names
from olmo_rl.engines.growing import GrowingCompletion
from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.sampler import Sampler
from olmo_rl.nn.config import ModelConfig
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, read_groups
from olmo_rl.train.policy_module import PolicyTrainModuleConfig
from olmo_rl.types import Completion, Episode, Group, Prompt, Turn
from tests.jobs import STAGGERED, Job, assert_learned, assert_whole, metric, mishap, same_weights, train_tiny, verifier
from tests.learner.helpers import hf_model

MODEL = ModelConfig("tiny-moe", routing_replay=True)
PROMPTS = [(1, 2, 3, 4), tuple(range(20, 90))]
FLAGS = ["--model=tiny-moe", "--model.routing_replay=true"]


@pytest.fixture(scope="module")
def groups():
    sampler = Sampler(LearnerConfig(precision="float32").build(MODEL))
    drawn = sampler.sample(PROMPTS, max_tokens=9, samples=3, stop_tokens=[])
    return [
        Group(number, 0, Prompt(str(number), prompt), tuple(Episode(c, "", float(i)) for i, c in enumerate(group)))
        for number, (prompt, group) in enumerate(zip(PROMPTS, drawn, strict=True))
    ]


def transformers_pass(tokens, routes=()):
    """Log-probs and each layer's experts. `routes` are forced on the last positions."""
    model, chosen = hf_model("tiny-moe"), []

    def force(router, inputs, output):
        logits, _, experts = output
        experts = experts.clone()
        for position, route in enumerate(routes, len(experts) - len(routes)):
            if route:
                experts[position] = torch.tensor(list(route)).view(2, 2)[len(chosen)]
        chosen.append(experts)
        weights = logits.softmax(-1).gather(1, experts)
        return logits, weights / weights.sum(-1, keepdim=True), experts

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(force)
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    return logprobs, torch.stack(chosen, 1)


def test_the_engine_reports_the_experts_that_transformers_chooses(groups):
    for group in groups:
        for episode in group.episodes:
            _, chosen = transformers_pass([*group.prompt.tokens, *episode.completion.tokens])
            assert episode.completion.routes == tuple(bytes(row.flatten().tolist()) for row in chosen[-9:])


def step(groups, model=MODEL):
    module = PolicyTrainModuleConfig(precision="float32", advantages="standard").build(model)
    module.train_batch({"groups": groups})
    router_gradient = module.learner.policy.parameters["blocks.0.feed_forward.router.weight"].grad.norm()
    module.optim_step()
    assert router_gradient > 0
    return module.metrics


def with_other_routes(group, turns):
    """As if an engine had chosen the next experts along, had lost one token's route, and had not yet given the last."""
    episodes = []
    for episode in group.episodes:
        routes = [bytes((expert + 1) % 8 for expert in route) for route in episode.completion.routes[:-1]]
        routes[2] = b""
        logprobs, _ = transformers_pass([*group.prompt.tokens, *episode.completion.tokens], [*routes, b""])
        completion = dataclasses.replace(episode.completion, routes=tuple(routes), logprobs=logprobs[-9:].tolist())
        episodes.append(dataclasses.replace(episode, completion=completion, turns=turns))
    return dataclasses.replace(group, episodes=tuple(episodes))


@pytest.mark.parametrize("turns", [(), (Turn(4), Turn(5))])
def test_the_learner_computes_with_the_given_experts_and_counts_where_it_differs(groups, turns):
    own = step(groups)
    assert own[metric_names.ROUTING_DISAGREEMENT] == 0 and own[metric_names.LOGPROB_GAP] < 1e-6
    assert 1 < own[metric_names.LAYER_IMBALANCE.format(LAYER=0)] <= own[metric_names.EXPERT_IMBALANCE] <= 4

    others = [with_other_routes(group, turns) for group in groups]
    replayed, ignored = step(others), step(others, ModelConfig("tiny-moe"))
    assert replayed[metric_names.LOGPROB_GAP] < 1e-6 and ignored[metric_names.LOGPROB_GAP] > 1e-3
    assert replayed[metric_names.ROUTING_DISAGREEMENT] > 0.9 and metric_names.ROUTING_DISAGREEMENT not in ignored
    # Two samples of each group have an advantage. They have 7 routes each, and share the first one's row.
    assert replayed[metric_names.REPLAYED_TOKENS] == 2 * (2 * 7 - 1)


def test_routes_stay_beside_their_tokens_when_earlier_ones_have_none():
    growing = GrowingCompletion.copy_of(Completion((1, 2), (0.0, 0.0), (0, 0)))
    growing.extend(GrowingCompletion.copy_of(Completion((1, 2, 3), (0.0,) * 3, (0,) * 3, None, (b"", b"", b"c")), 2))
    assert growing.so_far().routes == (b"", b"", b"c")


def test_a_dense_model_is_refused():
    with pytest.raises(UsageError, match="routing_replay"):
        LearnerConfig().build(ModelConfig("tiny", routing_replay=True))


def trained_completions(folder, step):
    rollouts = read_groups(RunFolder(folder).rollouts(step), StepRollouts)
    return [episode.completion for group in rollouts.trained for episode in group.episodes]


def test_it_learns_on_two_ranks_across_a_resume_and_replays_to_the_same_bits(tmp_path):
    run, flags = tmp_path / "run", [*FLAGS, "--steps=15", STAGGERED]
    assert train_tiny(run, *flags, mishap("SIGTERM", "post_step", 3), ranks=2).wait() == [143, 143]
    train_tiny(run, *flags, ranks=2).succeed()
    assert_learned(run)
    assert_whole(run, 15)
    for number in range(1, 16):
        assert all(list(map(len, c.routes)) == [4] * len(c.tokens) for c in trained_completions(run, number))
    # Stale weights chose some of the experts.
    assert 0 < np.mean(metric(run, metric_names.ROUTING_DISAGREEMENT)) < 0.9
    Job(tmp_path / "replay", "replay", run, ranks=2).succeed()
    assert same_weights(run, tmp_path / "replay")


@pytest.mark.full
def test_a_synchronous_run_resumes_to_the_same_bits(tmp_path):
    flags = [*FLAGS, "--steps=5", "--max-staleness=0", "--train_module.cp_config.degree=2"]
    train_tiny(tmp_path / "whole", *flags, ranks=2).succeed()
    train_tiny(tmp_path / "cut", *flags, mishap("SIGTERM", "post_step", 2), ranks=2).wait()
    train_tiny(tmp_path / "cut", *flags, ranks=2).succeed()
    assert same_weights(tmp_path / "whole", tmp_path / "cut")
    assert max(metric(tmp_path / "cut", metric_names.ROUTING_DISAGREEMENT)) < 0.01


@pytest.mark.full
def test_engines_in_other_processes_keep_routes_across_a_resume(tmp_path):
    run = tmp_path / "run"
    flags = [*FLAGS, "--steps=4", "--max-staleness=2", "--max-tokens=200", "--data_loader.engine.count=2", STAGGERED]
    flags += [verifier("right_when_odd"), "--train_module.optim.lr=1e-4", "--data_loader.samples_per_prompt=4"]
    assert train_tiny(run, *flags, mishap("SIGTERM", "post_step", 1)).wait() == [143]
    train_tiny(run, *flags).succeed()
    assert_whole(run, 4)
    for number in range(1, 5):
        assert all(list(map(len, c.routes)) == [4] * len(c.tokens) for c in trained_completions(run, number))
