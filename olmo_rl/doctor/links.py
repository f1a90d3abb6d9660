"""The chain of a run, from the driver to the verifiers."""

import asyncio
from pathlib import Path

import torch.distributed as dist

from olmo_rl.doctor import machine
from olmo_rl.doctor.chain import Link
from olmo_rl.doctor.sampling import EngineTrial
from olmo_rl.envs.environments import Environments
from olmo_rl.errors import RunError
from olmo_rl.learner.core import Learner
from olmo_rl.nn.hub import load_hf_config, load_tokenizer
from olmo_rl.rewards.scorer import Scorer
from olmo_rl.run.config import BaseRunConfig, RunConfig
from olmo_rl.run.reward_config import RewardModelRunConfig
from olmo_rl.run.uploading import explaining_cloud_errors, mirror_of
from olmo_rl.train.wandb_callback import check_wandb
from olmo_rl.types import Completion, Datum, Prompt

LOADING_SECONDS = 1800.0
"""For a link that may download or compile."""
_CHECKPOINT_BYTES = 12
"""For each trained parameter: its value and Adam's two moments, in float32."""


class Examination:
    """`links()` go in order, since each uses what the earlier ones built. Nothing stays in the save folder."""

    def __init__(self, config: BaseRunConfig) -> None:
        self._config = config
        self._engines: EngineTrial | None = None

    def links(self) -> list[Link]:
        links = [
            Link("driver", machine.try_driver),
            Link("kernels", lambda: machine.try_kernels(self._config.train_module.dtype())),
            Link("collective", machine.try_collective),
            Link("data", self._read_data, LOADING_SECONDS),
            Link("learner", self._run_learner, LOADING_SECONDS),
            Link("save folder", self._try_save_folder),
        ]
        config = self._config
        if isinstance(config, RunConfig):
            links += [
                Link("verifiers", lambda: self._try_verifiers(config), LOADING_SECONDS),
                Link("engine start", lambda: self._start_engines(config), LOADING_SECONDS),
                Link("log-probs", lambda: self._trial.compare_logprobs()),
                Link("weight update", lambda: self._trial.update_weights()),
            ]
        return links

    def close(self) -> None:
        if self._engines is not None:
            self._engines.close()

    def _read_data(self) -> str:
        config = self._config
        check_wandb(config.trainer.callbacks)
        load_hf_config(config.model.source)
        self._tokenizer = load_tokenizer(config.model.source)
        self._dataset = vars(config)["dataset"].build(self._tokenizer)
        if not isinstance(config, RunConfig):
            return "The rows are read."
        self._eval_sets = config.eval.build(config.dataset, self._tokenizer)
        return f"{len(self._dataset):,} prompts and {len(self._eval_sets)} evaluation set(s) are read."

    def _run_learner(self) -> str:
        """Loads the model as the run would, and takes it forward and backward through the run's own kernels."""
        is_reward_model = isinstance(self._config, RewardModelRunConfig)
        self._learner = learner = Learner(self._config.train_module, self._config.model, scalar_head=is_reward_model)
        tokens = self._tokenizer.encode("A few words, to go forward and backward through the model.")
        datum = Datum(tokens[:-1], {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)})
        learner.forward_backward([datum], "cross_entropy")
        step = learner.optim_step(lr=0.0)  # This allocates the optimizer's state, and changes no weight.
        if step.skipped or not step.grad_norm > 0:
            raise RunError(f"The gradient's norm is {step.grad_norm}. Try train_module.precision=float32.")
        found = f"{self._config.model.name} took a step on {learner.device}, with {learner.model.kernel} attention."
        if learner.device.type == "cpu":
            return found
        learner.try_largest_pack(self._longest_sequence())
        return f"{found} The largest pack fits."

    def _longest_sequence(self) -> int:
        config = self._config
        if isinstance(config, RunConfig):
            return config.dataset.max_prompt_tokens + config.data_loader.max_tokens
        return vars(config)["dataset"].max_tokens

    def _try_save_folder(self) -> str:
        trained = sum(parameter.numel() for parameter in self._learner.model.parameters() if parameter.requires_grad)
        mirror = mirror_of(self._config.trainer)
        if mirror is None:
            return machine.try_save_folder(Path(self._config.trainer.save_folder), _CHECKPOINT_BYTES * trained)
        with explaining_cloud_errors(mirror.url):
            mirror.try_writing()
        return f"{mirror.url} can be written. {machine.try_save_folder(mirror.local, _CHECKPOINT_BYTES * trained)}"

    def _try_verifiers(self, config: RunConfig) -> str:
        """Each verifier grades one reply to a row that names it. Only rank 0 scores, as in a run."""
        if dist.is_initialized() and dist.get_rank() > 0:
            return ""
        rows: dict[str, Prompt] = {}
        for dataset in [self._dataset, *self._eval_sets.values()]:
            config.data_loader.rewards.check_dataset(dataset)
            for prompt in dataset:
                if rows.keys() >= dataset.verifier_rows.keys():
                    break
                rows = dict.fromkeys(prompt.verifiers, prompt) | rows
        loader = config.data_loader
        scorer = loader.rewards.build(loader.max_tokens, tokenizer=self._tokenizer, names=list(rows))
        asyncio.run(_grade_each(scorer, Environments(loader), rows))
        return f"{', '.join(rows)} gave a verdict."

    def _start_engines(self, config: RunConfig) -> str:
        self._engines = EngineTrial(config, self._learner, self._dataset)
        return self._engines.start()

    @property
    def _trial(self) -> EngineTrial:
        assert self._engines is not None
        return self._engines


async def _grade_each(scorer: Scorer, environments: Environments, rows: dict[str, Prompt]) -> None:
    reply = "<think>One and one.</think> <answer>The answer is \\boxed{2}.</answer>"
    try:
        await environments.start()
        await scorer.start()
        for prompt in rows.values():
            (episode,) = await scorer.score(prompt, [Completion((0,), (0.0,), (0,), "stop")], [reply])
            if episode.fault is not None:
                names = " or ".join(prompt.verifiers)
                raise RunError(f"The verifier {names} gave no verdict on row {prompt.id} ({episode.fault}). See above.")
    finally:
        await scorer.close()
        await environments.close()
