"""A program written against release 0.1.0, which uses each of its public names. It must run unchanged for ever."""

import asyncio
import json
from pathlib import Path

import torch
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback

import olmo_rl as rl

TASKS = "olmo_rl.recipes.tasks"
model = rl.ModelConfig("tiny")
tokenizer = rl.load_tokenizer("tiny")


def own_loop():
    config = rl.LearnerConfig(optim=AdamWConfig(lr=1e-2), pack_tokens=256)
    learner = config.build(rl.ModelConfig("tiny", rl.LoraConfig(rank=2)))
    assert isinstance(learner, rl.Learner)
    inputs = {"target_tokens": [2, 3, 4], "weights": [1, 1, 1]}
    data = [rl.Datum([1, 2, 3], inputs, 1, "only")]
    [before] = learner.forward(data, temperature=1.0)

    result = learner.forward_backward(data, "cross_entropy")
    assert abs(result.loss + before.sum()) < 1e-4 and len(result.losses) == len(result.logprobs) == 1
    step = learner.optim_step(lr=1e-2)
    assert step.grad_norm > 0 and not step.skipped and step.culprits == []
    assert [(visit.sample, visit.tokens, visit.rank) for visit in step.visits] == [("only", 2, 0)]
    [after] = learner.forward(data)
    assert after.sum() > before.sum()

    def token_loss(logprobs, entropy, inputs):
        return -inputs["weights"] * logprobs, {"entropy": entropy}

    assert learner.forward_backward(data, token_loss).metrics["entropy"] > 0
    assert learner.forward_backward_custom(data, lambda _, logprobs: (-logprobs[0].sum(), {"one": 1})).metrics["one"]
    learner.zero_grads()
    reference = rl.ReferenceConfig().build(learner)
    assert torch.allclose(reference.forward(data)[0], before, atol=1e-5)

    learner.save_state("state")
    learner.load_state_dict(learner.state_dict(optim=True))
    learner.load_state("state", optim=False)
    assert torch.equal(learner.forward(data)[0], after)
    assert [name for name, _ in learner.weights().tensors()] == list(learner.weights().shapes)
    learner.export("adapter")
    learner.export("merged", merge=True, chat_template="{{ messages[0].content }}")
    assert Path("adapter/adapter_config.json").exists()

    sampler = rl.Sampler(learner, seed=1, max_sequences=4, cache_tokens=256)
    [completions] = sampler.sample(
        [[1, 2]], max_tokens=3, samples=2, temperature=0.5, top_p=0.9, stop_tokens=[], stop_strings=["never"]
    )
    assert len(completions) == 2
    for completion in completions:
        assert len(completion.tokens) == len(completion.logprobs) == 3
        assert completion.finish == "length" and completion.truncated
    return learner, completions


def engines_and_rewards(learner, completions):
    data = rl.PromptDatasetConfig([f"{TASKS}:arithmetic_held_out"], verifier="gsm8k")
    prompts = data.build(tokenizer, evaluation=True)
    rewards = rl.RewardConfig(scale=2.0)
    rewards.check(["gsm8k"])

    async def use_both():
        pool = rl.EngineConfig().build(learner.model_config.engine_config(), Path("merged"), max_length=64)
        scorer = rewards.build(8)
        await pool.start()
        await scorer.start()
        await asyncio.to_thread(pool.publish, 0, learner.weights())
        episodes = await scorer.score(prompts[0], completions, [f"It is {prompts[0].ground_truth}", "No."])
        await scorer.close()
        await pool.close()
        return episodes

    assert [(episode.reward, episode.correct) for episode in asyncio.run(use_both())] == [(2, True), (0, False)]


class Watcher(Callback):
    """Reads batches in the form that the manual gives."""

    steps = 0

    def pre_step(self, batch):
        assert batch["temperature"] == 1.0 and len(batch["groups"]) == 2
        for group in batch["groups"]:
            assert group.prompt.tokens and group.prompt.messages and group.prompt.ground_truth == 8
            for episode in group.episodes:
                assert len(episode.completion.tokens) == len(episode.completion.versions) and episode.reward >= 0
        Watcher.steps += 1


def olmo_core_script():
    data = rl.PromptDatasetConfig([rl.SourceConfig(f"{TASKS}:digit_requests", count=8)], verifier="digits")
    rewards = rl.RewardConfig(verifiers={"digits": rl.VerifierConfig(f"{TASKS}:digit_share", weight=1.0)})
    loader = rl.RolloutDataLoaderConfig(2, 4, 8, engine=rl.EngineConfig(max_sequences=8), rewards=rewards)
    loss = rl.PolicyLossConfig("cispo", kl_weight=0.01)
    module = rl.PolicyTrainModuleConfig(loss=loss, advantages="standard", reference=rl.ReferenceConfig()).build(model)
    dataset = data.build(tokenizer)
    loader.check(dataset)
    trainer = TrainerConfig(save_folder="script", max_duration=Duration.steps(2)).build(
        module, loader.build(dataset, dp_process_group=module.dp_process_group)
    )
    evaluation = rl.EvalConfig({"digits": rl.SourceConfig(f"{TASKS}:digit_requests", count=2)}, verifier="digits")
    trainer.add_callback("eval", rl.EvalCallback(evaluation, evaluation.build(data, tokenizer)))
    trainer.add_callback("export", rl.ExportCallback(every=2, at_end=True))
    trainer.add_callback("diagnostics", rl.DiagnosticsCallback())
    trainer.add_callback("keepalive", rl.KeepaliveCallback())
    trainer.add_callback("wandb", rl.WandBRunCallback({"note": "off"}))
    trainer.add_callback("watcher", Watcher())
    trainer.fit()
    assert Watcher.steps == 2 and Path("script/hf/step000002/config.json").exists()
    assert "eval/pass_at_k" in json.loads(Path("script/metrics.jsonl").read_text().splitlines()[-1])


def whole_runs():
    recipe = rl.load_recipe("tiny")
    config = rl.RunConfig(
        model=model,
        dataset=recipe.dataset,
        data_loader=recipe.data_loader,
        trainer=TrainerConfig(save_folder="whole", max_duration=Duration.steps(1)),
    )
    assert rl.start_run(config, {}).global_step == 1

    pairs = [{"prompt": f"Say {n}.", "chosen": f" {n}", "rejected": " No."} for n in range(20)]
    Path("pairs.json").write_text(json.dumps(pairs))
    reward_run = rl.RewardModelRunConfig(
        model=model,
        dataset=rl.PreferenceDatasetConfig(["pairs.json"], held_out=0.2),
        data_loader=rl.PreferenceDataLoaderConfig(pairs_per_step=8),
        train_module=rl.RewardTrainModuleConfig(margin=0.1),
        trainer=TrainerConfig(save_folder="reward", max_duration=Duration.epochs(1)),
    )
    trainer = reward_run.build()
    trainer.fit()
    assert trainer.global_step == 2


def errors():
    assert issubclass(rl.RunError, RuntimeError)
    try:
        rl.load_recipe("no-such-recipe")
    except rl.UsageError as error:
        assert isinstance(error, ValueError)
    else:
        raise AssertionError("an unknown recipe must be refused")


engines_and_rewards(*own_loop())
olmo_core_script()
whole_runs()
errors()
