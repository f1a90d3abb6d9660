"""From the arguments of `olmo-rl eval` to finished evaluations. Every mistake is found before a model loads."""

import argparse
import dataclasses
import json
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_rl.cli.data import defined_verifiers, source_options
from olmo_rl.data.config import PromptDatasetConfig, SourceConfig, as_source
from olmo_rl.data.dataset import PromptDataset
from olmo_rl.data.sources import benchmark_of, source_label
from olmo_rl.engines.config import EngineConfig
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.errors import UsageError
from olmo_rl.evals.config import EvalConfig
from olmo_rl.evals.folder import EvalFolder
from olmo_rl.evals.plan import EvalPlan, plan_evaluation
from olmo_rl.evals.standalone import evaluate_model
from olmo_rl.evals.summary import check_same_problems
from olmo_rl.nn.hub import context_length, load_hf_config, load_tokenizer, stop_tokens
from olmo_rl.notices import NOTICE
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.run.config import RunConfig
from olmo_rl.run.named_model import NamedModel
from olmo_rl.run.overrides import override, parse_flags
from olmo_rl.run.stored_config import read_run_config
from olmo_rl.store.folder import RunFolder, find_checkpoint

log = logging.getLogger(__name__)

_LOADER_KEYS = ("rewards", *(field.name for field in dataclasses.fields(EnvSettings)))
"""The settings under `data_loader` that an evaluation reads and that have no option of their own."""
_ANY_DATE = "2000-01-01"


@dataclass(frozen=True)
class Result:
    """The evaluation of one model on one set."""

    model: str
    data: str
    out: Path


def evaluate_all(args: argparse.Namespace) -> list[Result]:
    """One run's verifiers and lengths apply to every model, or their scores could not be compared."""
    models = {name: NamedModel(name) for name in args.models}
    run_name, run = _first_run(args.models)
    config = _rollout_config(args, run)
    evaluation = _eval_config(args, run, config.max_tokens)
    if run_name is not None:
        log.log(
            NOTICE,
            f"Evaluating with the rewards and limits of {run_name}, where no option changes them: at most "
            f"{config.max_tokens:,} tokens, and the verifier {evaluation.verifier or 'that each row names'}.",
        )

    results, work = [], []
    for name, model in models.items():
        prompting = model.prompting
        if not prompting and run_name is not None and model.base.partition("@")[0] == _base_name(models[run_name]):
            prompting = models[run_name].prompting  # The run's starting model is asked as the run asked it.
        planner = _Planner(args, name, model, prompting, config, evaluation)
        results += [planner.add(data) for data in evaluation.sets]
        work.append(planner)
    if len({result.out for result in results}) < len(results):
        raise UsageError("Two of these evaluations would share a folder. Run them one by one, each with its own --out.")
    for planner in work:
        planner.evaluate()
    return results


class _Planner:
    """Collects the unfinished evaluations of one model, which then loads once for all of them."""

    def __init__(
        self,
        args: argparse.Namespace,
        name: str,
        model: NamedModel,
        prompting: dict[str, Any],
        config: RolloutConfig,
        evaluation: EvalConfig,
    ) -> None:
        self._args, self._name, self._model = args, name, model
        self._config, self._evaluation = config, evaluation
        self._hf_config = load_hf_config(model.base)
        self._tokenizer = load_tokenizer(model.base)
        self._data = _dataset_config(args, prompting)
        self._plans: dict[Path, EvalPlan] = {}
        self._datasets: list[PromptDataset] = []

    def add(self, data: str) -> Result:
        args = self._args
        if self._data.date is None and self._data.renderer(self._tokenizer).writes_date:
            # The same command must find its folder on any day, and then go on with the day on which it began.
            out = self._folder(data, self._plan(data, _ANY_DATE)[1])
            dataset, plan = self._plan(data, EvalFolder(out).stored_settings().get("date"))
        else:
            dataset, plan = self._plan(data, self._data.date)
            out = self._folder(data, plan)

        rows = sum("+" not in row.id for row in dataset.rows()) + dataset.skipped
        if args.count and args.count > rows:
            raise UsageError(f"--count is {args.count}, but {data} has only {rows} problems.")
        if args.compare:
            check_same_problems([prompt.id for prompt in plan.prompts], data, EvalFolder(args.compare))
        if EvalFolder(out).summary(plan.settings) is None:
            self._config.check(dataset)
            dataset.warn_past_context(context_length(self._hf_config), self._config.max_tokens)
            self._plans[out] = plan
            self._datasets.append(dataset)
        return Result(self._name, data, out)

    def evaluate(self) -> None:
        if self._plans:
            evaluate_model(self._model.write, self._config, self._datasets[0], self._plans)

    def _plan(self, data: str, date: str | None) -> tuple[PromptDataset, EvalPlan]:
        only_this_set = self._evaluation.replace(sets={"data": self._evaluation.sets[data]})
        dataset = only_this_set.build(self._data.replace(date=date), self._tokenizer)["data"]
        sampling = self._evaluation.sampling(self._config.sampling(dataset.renderer, stop_tokens(self._model.base)))
        return dataset, plan_evaluation(data, dataset, self._config, sampling, self._args.samples, self._model.identity)

    def _folder(self, data: str, plan: EvalPlan) -> Path:
        args = self._args
        if args.out and len(args.models) == len(self._evaluation.sets) == 1:
            return args.out
        checksum = zlib.crc32(json.dumps(plan.settings).encode())
        label = source_label(as_source(self._evaluation.sets[data]).path)
        return (args.out or Path("evals")) / f"{Path(self._name).name}-{label}-{checksum:08x}"


def _first_run(models: list[str]) -> tuple[str, RunConfig] | tuple[None, None]:
    for name in models:
        checkpoint = find_checkpoint(Path(name).expanduser())
        if checkpoint is not None and (folder := RunFolder(checkpoint.resolve().parent)).config.is_file():
            config = read_run_config(folder)
            if isinstance(config, RunConfig):
                return name, config
    return None, None


def _base_name(model: NamedModel) -> str:
    return model.base.partition("@")[0]


def _rollout_config(args: argparse.Namespace, run: RunConfig | None) -> RolloutConfig:
    config = RolloutConfig(seed=args.seed)
    if run is not None:
        config = config.replace(**{key: getattr(run.data_loader, key) for key in (*_LOADER_KEYS, "stop_strings")})
        config.max_tokens = run.eval.max_tokens or run.data_loader.max_tokens
    if args.max_tokens is not None:
        config.max_tokens = args.max_tokens
    if "" in args.stop:
        raise UsageError("--stop must not be empty.")
    config.stop_strings = args.stop or config.stop_strings
    config.rewards = config.rewards.replace(
        verifiers=config.rewards.verifiers
        | defined_verifiers(args, [name.lower() for name in config.rewards.verifiers]),
        overlong_tokens=max(0, min(config.rewards.overlong_tokens, config.max_tokens)),
    )

    engine_changes, changes = {}, {}
    for key, value in parse_flags(args.overrides):
        section, _, rest = key.partition(".")
        if section == "engine" and rest:
            engine_changes[rest] = value
        elif section == "data_loader" and rest.partition(".")[0] in _LOADER_KEYS:
            changes[rest] = value
        else:
            raise UsageError(f"There is no option --{key}. See olmo-rl eval --help.")
    config = override(config, changes)
    config.engine = override(EngineConfig(), engine_changes)
    config.engine.validate()
    config.engine.check_installed()
    if "count" not in engine_changes:
        config.engine = config.engine.for_every_gpu()
    return config


def _eval_config(args: argparse.Namespace, run: RunConfig | None, max_tokens: int) -> EvalConfig:
    """Its sets are by the names that the user knows them by, which need not be fit for folders."""
    options = {key: value for key, value in source_options(args).items() if value is not None}
    if args.count is not None:
        options |= {"count": args.count, "fraction": None}
    sources: dict[str, str | SourceConfig] = {data: _with_runs_verifier(data, run) for data in args.data}
    verifier = None
    if not sources and run is not None:
        sources, verifier = run.eval.sets, run.eval.verifier
    if not sources:
        raise UsageError(
            f"Give --data to evaluate a model. Without it, {args.models[0]} must be a finished evaluation."
        )
    sets: dict[str, str | SourceConfig] = {name: as_source(each).replace(**options) for name, each in sources.items()}
    config = EvalConfig({}, 1, args.samples, args.temperature, args.top_p, max_tokens, args.verifier or verifier)
    config.validate()
    return config.replace(sets=sets)


def _with_runs_verifier(data: str, run: RunConfig | None) -> SourceConfig:
    """A benchmark that is named by its short name is graded its own way, whatever the run was trained on."""
    if run is None or benchmark_of(data):
        return SourceConfig(data)
    return SourceConfig(data, verifier=run.eval.verifier or run.dataset.verifier)


def _dataset_config(args: argparse.Namespace, prompting: dict[str, Any]) -> PromptDatasetConfig:
    data = PromptDatasetConfig(max_prompt_tokens=args.max_prompt_tokens, **prompting)
    if args.chat_template:
        data = data.replace(chat_template=args.chat_template, template_variables={})
    if args.system_prompt is not None:
        data.system_prompt = args.system_prompt
    for assignment in args.template_variable:
        if "=" not in assignment:
            raise UsageError(f"--template-variable takes NAME=VALUE, as enable_thinking=false, not '{assignment}'.")
        data = override(data, parse_flags([f"--template_variables.{assignment}"]))
    return data
