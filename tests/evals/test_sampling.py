import asyncio
import contextlib
import json
from array import array

import pytest

from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.protocol import Sampling
from olmo_rl.errors import RunError, UsageError
from olmo_rl.evals import sampling
from olmo_rl.evals.folder import EvalFolder, UnfinishedProblem
from olmo_rl.evals.plan import EvalPlan
from olmo_rl.evals.sampling import evaluate
from olmo_rl.evals.summary import compare
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.types import Completion, Episode, Prompt
from tests.rollout.workers import make_workers

PROMPTS = [Prompt(f"p{n}", (1, 2, 3 + n)) for n in range(6)]
LENGTH = 60


class Parity:
    """Calls a completion correct by its first token. It scores only so many groups, and then never returns."""

    def __init__(self, groups=1000, rule=lambda token: token % 2 == 0):
        self.groups, self.rule, self.stuck = groups, rule, 0

    async def score(self, prompt, completions, texts):
        self.groups -= 1
        if self.groups < 0:
            self.stuck += 1
            await asyncio.Event().wait()
        return tuple(Episode(c, text, 0.0, self.rule(c.tokens[0])) for c, text in zip(completions, texts, strict=True))


@contextlib.asynccontextmanager
async def evaluating(out, scorer=None, prompts=PROMPTS, **options):
    engine = EngineConfig(precision="float32", max_sequences=4).build(
        load_hf_config("tiny"), model_folder("tiny"), max_length=99
    )
    await engine.start()
    try:
        await asyncio.to_thread(engine.publish, 3, FolderWeights(model_folder("tiny")))
        workers = make_workers(engine, scorer or Parity())
        options = {"sampling": Sampling(LENGTH), "samples": 2, "seed": 0, "version": 3} | options
        yield engine, asyncio.create_task(evaluate(workers, EvalPlan(prompts, **options), out))
    finally:
        await engine.close()


def finish(out, *args, **options):
    """The summary, and how many tokens it took."""

    async def run():
        async with evaluating(out, *args, **options) as (engine, task):
            return await task, await engine.tokens_generated()

    return asyncio.run(run())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    finish(out)
    return out


def test_every_sample_is_kept_and_a_finished_evaluation_is_not_run_again(whole):
    samples = [json.loads(line) for line in (whole / "samples.jsonl").read_text().splitlines()]
    assert [(sample["id"], sample["sample"]) for sample in samples] == [(p.id, n) for p in PROMPTS for n in range(2)]
    assert len({tuple(sample["tokens"]) for sample in samples}) == 12
    summary, tokens = finish(whole)
    assert tokens == 0 and summary == json.loads((whole / "summary.json").read_text())
    assert summary["avg_at_k"] == sum(sample["tokens"][0] % 2 == 0 for sample in samples) / 12
    assert sorted(file.name for file in whole.iterdir()) == ["samples.jsonl", "summary.json"]


def test_an_interrupted_evaluation_draws_no_token_twice(whole, tmp_path):
    async def interrupt():
        """At the end one problem is stored, one or more wait for their scores, and others are half done."""
        scorer = Parity(groups=1)
        async with evaluating(tmp_path, scorer) as (engine, task):
            while not scorer.stuck or await engine.tokens_generated() <= 4 * LENGTH:
                await asyncio.sleep(0.001)
            await engine.pause()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and await engine.partials() == {}
            return await engine.tokens_generated()

    before = asyncio.run(interrupt())
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"id": "p5", "sample": 0}\n{"id": "p5", "sam')  # as a crash in mid-write leaves it
    with pytest.raises(UsageError, match="differs in: seed"):
        finish(tmp_path, seed=1)
    _, after = finish(tmp_path)
    assert before + after == 12 * LENGTH
    for name in ("samples.jsonl", "summary.json"):
        assert (tmp_path / name).read_text() == (whole / name).read_text()


def drawn_tokens(file):
    for problem in json.loads(file.read_text())["partials"].values():
        yield problem["episodes"][0]["completion"]["tokens"]


def test_tokens_are_saved_now_and_then_in_case_of_a_kill(tmp_path, monkeypatch):
    async def watch():
        async with evaluating(tmp_path, Parity(groups=0)) as (_, task):
            file = tmp_path / "unfinished.json"
            while not file.exists() or not any(drawn_tokens(file)):
                await asyncio.sleep(0.01)
            assert task.cancel()
            await asyncio.wait([task])

    monkeypatch.setattr(sampling, "SAVE_EVERY", 0.02)
    asyncio.run(asyncio.wait_for(watch(), 60))


def test_the_arrays_that_separate_engines_return_are_saved(tmp_path):
    folder, partial = EvalFolder(tmp_path), Completion(array("i", [7]), array("f", [-0.5]), array("i", [3]))
    folder.save_unfinished({"samples": 1}, {"p": UnfinishedProblem((Episode(partial, "", 0.0),))})
    expected = {"p": UnfinishedProblem((Episode(Completion((7,), (-0.5,), (3,)), "", 0.0),))}
    assert folder.resume({"samples": 1}) == ({}, expected)

    first_format = {"format": 1, "settings": {"samples": 1}, "partials": {"p": [[[7], [-0.5], [3], None]]}}
    (tmp_path / "unfinished.json").write_text(json.dumps(first_format))
    assert folder.summary({"samples": 1, "top_k": 5, "rewards": "unknown to format 1"}) is None
    assert folder.resume({"samples": 1}) == ({}, expected)


def test_tokens_of_another_weight_version_are_refused(tmp_path):
    with pytest.raises(RunError, match=r"version 2 got tokens of the versions \[3\]"):
        finish(tmp_path, version=2, sampling=Sampling(2))
    assert not (tmp_path / "summary.json").exists()


def test_a_comparison_pairs_problems_by_id(whole, tmp_path):
    finish(tmp_path / "reversed", prompts=PROMPTS[::-1], sampling=Sampling(2))
    same = compare(whole, tmp_path / "reversed")["avg_at_k"]
    # With no difference on any of 6 problems: 1.96 sqrt(2) / 8.
    assert same["difference"] == 0 and same["interval"] == pytest.approx([-0.34648, 0.34648], abs=1e-4)

    finish(tmp_path / "perfect", Parity(rule=lambda token: True), sampling=Sampling(2), samples=1)
    gain = compare(tmp_path / "perfect", whole)
    assert gain["avg_at_k"]["difference"] == pytest.approx(1 - same["this"]) and "pass_at_k" not in gain

    finish(tmp_path / "fewer", prompts=PROMPTS[1:], sampling=Sampling(2))
    with pytest.raises(UsageError, match="needs the same problems.*share 5"):
        compare(whole, tmp_path / "fewer")
    (tmp_path / "fewer/summary.json").write_text('{"format": 99, "settings": {}}')
    with pytest.raises(UsageError, match="has format 99"):
        compare(whole, tmp_path / "fewer")
