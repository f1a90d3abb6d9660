"""What every `Engine` must do, checked against transformers.

Subclass `EngineContract` as `Test...` and give it a class-scoped fixture `engine`: one that is not yet started, for
`MODEL`, in float32, with room for `MAX_LENGTH` tokens and at most 16 sequences. It is started once, for all tests.
"""

import asyncio
import functools
import itertools
import math
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_hf_config
from olmo_rl.types import Completion

MODEL = "tiny"
MAX_LENGTH = 1024
PROMPT = tuple(range(3, 73))
_numbers = itertools.count(1)


class Policy:
    """A transformers model with seeded weights: an engine's `Weights`, and the reference for what it then samples."""

    def __init__(self, hf_config, seed=0):
        with torch.random.fork_rng(devices=[]):
            self.model = AutoModelForCausalLM.from_config(hf_config, dtype=torch.float32).requires_grad_(False).eval()
        generator = torch.Generator().manual_seed(seed)
        self.parameters = dict(self.model.named_parameters())
        for name, parameter in self.parameters.items():
            # Large enough for each layer to matter; norms and biases differ too, so that one left behind shows.
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.12, generator=generator)
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        self.readers = []

    def tensors(self):
        yield from self.parameters.items()
        self.readers.append(threading.current_thread())

    def distributions(self, prompt, tokens, temperature=1.0):
        """The log-probs of the whole vocabulary, where each of `tokens` was drawn."""
        logits = self.model(torch.tensor([(*prompt, *tokens)])).logits[0, len(prompt) - 1 : -1]
        return (logits / (temperature or 1.0)).log_softmax(-1)

    def logprobs(self, prompt, tokens, temperature=1.0):
        return self.distributions(prompt, tokens, temperature)[range(len(tokens)), tokens].tolist()

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tuple(tokens[len(prompt) :])

    def assert_drew(self, request, completions, tolerance=1e-4):
        assert len(completions) == len(request.seeds)
        for completion in completions:
            expected = self.logprobs(request.prompt, completion.tokens, request.sampling.temperature)
            assert completion.logprobs == pytest.approx(expected, abs=tolerance)


def constant_policy(hf_config, odds):
    """Whatever came before, token t is drawn in proportion to odds[t], and all others have no chance."""
    policy = Policy(hf_config)
    for parameter in policy.parameters.values():
        parameter.zero_()
    embedding = policy.parameters["model.embed_tokens.weight"]
    head = policy.parameters.get("lm_head.weight", embedding)
    # Only feature 0 is ever set, and the final norm makes it 1, whichever token it came from.
    embedding[:, 0] = head[:, 0] = 10.0
    policy.parameters["model.norm.weight"][0] = 1 / math.sqrt(hf_config.hidden_size)
    for token, odd in odds.items():
        head[token, 0] = 50.0 + math.log(odd)
    return policy


def ask(prompt=PROMPT, samples=1, *, seed=0, max_tokens=8, partial=(), urgent=False, **sampling):
    seeds = tuple(range(seed, seed + samples))
    return Request(f"r{next(_numbers)}", tuple(prompt), seeds, Sampling(max_tokens, **sampling), partial, urgent)


async def publish(engine, weights):
    version = next(_numbers)
    await asyncio.to_thread(engine.publish, version, weights)
    return version


async def submit(engine, request):
    """Returns, with the running task, once the engine knows the request."""
    task = asyncio.create_task(engine.generate(request))
    while not task.done() and request.id not in await engine.partials():
        await asyncio.sleep(0)
    return task


async def pause_after(engine, request, tokens):
    """Pauses once every sample of a running request has that many tokens, and returns them."""
    while min(len(part.tokens) for part in (await engine.partials())[request.id]) < tokens:
        await asyncio.sleep(0)
    await engine.pause()
    return (await engine.partials())[request.id]


def on_the_engines_loop(test):
    @functools.wraps(test)
    def run(self, *args, **kwargs):
        self.runner.run(asyncio.wait_for(test(self, *args, **kwargs), 200))

    return run


class EngineContract:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, engine):
        """Also sends a request before the first weights, which only a new engine can show."""

        async def start():
            await engine.start()
            request = ask()
            early = await submit(engine, request)
            await asyncio.sleep(0.05)
            drawn_early = early.done() or await engine.tokens_generated()
            await asyncio.to_thread(engine.publish, 0, Policy(load_hf_config(MODEL)))
            return drawn_early, request, await early

        with asyncio.Runner() as runner:
            try:
                yield runner, runner.run(start())
            finally:
                runner.run(engine.close())
                runner.run(engine.close())

    @pytest.fixture(autouse=True)
    def fresh(self, engine, started):
        """Each test finds the engine running and idle, with `self.policy` published as `self.version`."""
        self.runner, self.first = started
        self.hf_config = load_hf_config(MODEL)
        self.policy = Policy(self.hf_config)
        self.runner.run(engine.resume())
        self.version = self.runner.run(publish(engine, self.policy))

    def test_requests_wait_for_the_first_weights(self):
        drawn_early, request, completions = self.first
        assert not drawn_early
        assert completions[0].versions == (0,) * 8
        self.policy.assert_drew(request, completions)

    @pytest.mark.parametrize("temperature", [1.0, 0.6, 1.7])
    @on_the_engines_loop
    async def test_logprobs_are_those_of_transformers(self, engine, temperature):
        before = await engine.tokens_generated()
        request = ask(samples=3, max_tokens=20, temperature=temperature)
        completions = await engine.generate(request)
        self.policy.assert_drew(request, completions)
        assert {(c.finish, len(c.tokens), c.versions) for c in completions} == {("length", 20, (self.version,) * 20)}
        assert len({completion.tokens for completion in completions}) == 3
        assert await engine.tokens_generated() == before + 60

    @on_the_engines_loop
    async def test_greedy_is_that_of_transformers(self, engine):
        request = ask(samples=2, max_tokens=12, temperature=0.0)
        completions = await engine.generate(request)
        assert [completion.tokens for completion in completions] == [self.policy.greedy(PROMPT, 12)] * 2
        self.policy.assert_drew(request, completions)

    @on_the_engines_loop
    async def test_more_requests_than_places_each_with_its_own_sampling(self, engine):
        requests = [
            ask(PROMPT[: 1 + 13 * index], 5, seed=10 * index, max_tokens=2 + index, temperature=index / 4)
            for index in range(6)
        ]
        for request, completions in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
            assert {len(completion.tokens) for completion in completions} == {request.sampling.max_tokens}
            self.policy.assert_drew(request, completions)

    @on_the_engines_loop
    async def test_a_sample_depends_on_its_own_seed_only(self, engine):
        group = await engine.generate(ask(samples=3, seed=2**63 - 3))
        (alone,) = await engine.generate(ask(seed=2**63 - 1))
        assert alone.tokens == group[2].tokens != group[1].tokens

    @on_the_engines_loop
    async def test_logprobs_include_the_temperature(self, engine):
        await publish(engine, constant_policy(self.hf_config, {5: 1, 6: 2}))
        completions = await engine.generate(ask((1,), 8, max_tokens=25, temperature=0.5))
        drawn = [pair for c in completions for pair in zip(c.tokens, c.logprobs, strict=True)]
        assert all(logprob == pytest.approx(math.log({5: 0.2, 6: 0.8}[token]), abs=1e-4) for token, logprob in drawn)
        assert 0.7 < sum(token == 6 for token, _ in drawn) / len(drawn) < 0.9

    @on_the_engines_loop
    async def test_top_p_gives_logprobs_among_the_kept_tokens(self, engine):
        await publish(engine, constant_policy(self.hf_config, {5: 0.5, 6: 0.3, 7: 0.2}))
        completions = await engine.generate(ask((1,), 4, max_tokens=16, top_p=0.7))
        drawn = {token: logprob for c in completions for token, logprob in zip(c.tokens, c.logprobs, strict=True)}
        assert drawn == pytest.approx({5: math.log(0.625), 6: math.log(0.375)}, abs=1e-4)

    @on_the_engines_loop
    async def test_only_the_given_stop_tokens_end_a_completion(self, engine):
        end = self.hf_config.eos_token_id
        await publish(engine, constant_policy(self.hf_config, {end: 3, 6: 1}))
        completions = await engine.generate(ask((6, end), 12, max_tokens=4, stop_tokens=(6, 9)))
        for completion in completions:
            assert completion.tokens[:-1] == (end,) * (len(completion.tokens) - 1)
            assert completion.finish == ("stop" if completion.tokens[-1] == 6 else "length")
            assert completion.finish == "stop" or len(completion.tokens) == 4
        assert len({len(completion.tokens) for completion in completions}) > 1

    @pytest.mark.parametrize("stop", ["abb", "é"])
    @on_the_engines_loop
    async def test_a_stop_string_ends_a_completion_with_its_last_token(self, engine, stop):
        """Token i is byte i. The prompt ends with most of the string, which does not count."""
        await publish(engine, constant_policy(self.hf_config, dict.fromkeys(stop.encode(), 1)))
        request = ask(stop.encode()[:-1], 6, max_tokens=200, stop_strings=("never", stop))
        for completion in await engine.generate(request):
            assert completion.finish == "stop"
            assert bytes(completion.tokens).find(stop.encode()) == len(completion.tokens) - len(stop.encode())

    @on_the_engines_loop
    async def test_samples_continue_from_their_partial_completions(self, engine):
        begun = Completion((9, 8, 7), (-1.0, -2.0, -3.0), (0, 0, 0))
        done = Completion((4,), (-0.5,), (0,), "stop")
        full = Completion((1,) * 6, (-0.25,) * 6, (0,) * 6)
        request = ask(samples=4, max_tokens=6, partial=(begun, done, Completion(), full))
        continued, same, new, ended = await engine.generate(request)
        assert same == done
        assert (ended.tokens, ended.finish) == (full.tokens, "length")
        assert (continued.tokens[:3], continued.logprobs[:3]) == (begun.tokens, begun.logprobs)
        assert continued.versions == (0, 0, 0) + (self.version,) * 3
        assert continued.logprobs[3:] == pytest.approx(self.policy.logprobs(PROMPT, continued.tokens)[3:], abs=1e-4)
        assert new.logprobs == pytest.approx(self.policy.logprobs(PROMPT, new.tokens), abs=1e-4)
        assert await engine.generate(ask(partial=(done,))) == (done,)

    @on_the_engines_loop
    async def test_a_stop_string_may_begin_in_the_partial_completion(self, engine):
        await publish(engine, constant_policy(self.hf_config, {ord("b"): 1}))
        begun = Completion((ord("a"),), (-1.0,), (0,))
        (completion,) = await engine.generate(ask(stop_strings=("ab",), partial=(begun,)))
        assert (bytes(completion.tokens), completion.finish) == (b"ab", "stop")

    @on_the_engines_loop
    async def test_one_completion_spans_two_versions(self, engine):
        request = ask(max_tokens=300)
        task = await submit(engine, request)
        (before,) = await pause_after(engine, request, 2)
        drawn = await engine.tokens_generated()
        version = await publish(engine, constant_policy(self.hf_config, {5: 1}))
        await asyncio.sleep(0.05)
        assert (await engine.partials())[request.id] == (before,), "new weights must not end a pause"
        assert await engine.tokens_generated() == drawn
        await engine.resume()
        (completion,) = await task
        turn = len(before.tokens)
        self.policy.assert_drew(request, [before])
        assert completion.tokens == before.tokens + (5,) * (300 - turn)
        assert completion.versions == (self.version,) * turn + (version,) * (300 - turn)

    @on_the_engines_loop
    async def test_weights_arrive_without_a_pause_and_label_each_token(self, engine):
        versions = {await publish(engine, constant_policy(self.hf_config, {5: 1})): 5}
        request = ask((1,), max_tokens=1000, stop_tokens=(6,))
        new = constant_policy(self.hf_config, {6: 1})
        task = await submit(engine, request)
        while not (await engine.partials())[request.id][0].tokens:
            await asyncio.sleep(0)
        versions[await publish(engine, new)] = 6
        (completion,) = await task
        assert completion.finish == "stop"
        assert [versions[version] for version in completion.versions] == list(completion.tokens)

    @on_the_engines_loop
    async def test_a_request_after_an_update_uses_no_older_cache(self, engine):
        prompt, new = PROMPT * 4, Policy(self.hf_config, seed=1)
        running = ask(prompt, max_tokens=700)
        task = await submit(engine, running)
        await pause_after(engine, running, 1)
        version = await publish(engine, new)
        later = ask(prompt, 2)
        answer = await submit(engine, later)
        await engine.resume()
        completions = await answer
        task.cancel()
        new.assert_drew(later, completions)
        assert completions[0].versions == (version,) * 8

    @on_the_engines_loop
    async def test_publish_reads_the_weights_once_on_its_callers_thread_and_keeps_a_copy(self, engine):
        given = Policy(self.hf_config)

        def learner():
            engine.publish(next(_numbers), given)
            return threading.current_thread()

        assert [await asyncio.to_thread(learner)] == given.readers
        for parameter in given.parameters.values():
            parameter.zero_()
        request = ask()
        self.policy.assert_drew(request, await engine.generate(request))

    @pytest.mark.parametrize("fault", ["missing", "shape", "extra"])
    @on_the_engines_loop
    async def test_an_update_that_does_not_fit_is_refused_and_changes_nothing(self, engine, fault):
        bad, name = Policy(self.hf_config, seed=1), "model.layers.1.mlp.up_proj.weight"
        if fault == "extra":
            name = "lm_head.bias"
        bad.parameters[name] = torch.zeros(3)
        if fault == "missing":
            del bad.parameters[name]
        bad.shapes = {name: tuple(parameter.shape) for name, parameter in bad.parameters.items()}
        with pytest.raises(ValueError, match=name):
            await publish(engine, bad)
        request = ask()
        self.policy.assert_drew(request, await engine.generate(request))

    @on_the_engines_loop
    async def test_a_pause_holds_every_request_and_partials_lists_them(self, engine):
        await engine.pause()
        await engine.pause()
        begun = Completion((9,), (-1.0,), (0,))
        requests = [ask(samples=2), ask(partial=(begun,))]
        tasks = [await submit(engine, request) for request in requests]
        await asyncio.sleep(0.05)
        assert await engine.partials() == {requests[0].id: (Completion(),) * 2, requests[1].id: (begun,)}
        await engine.resume()
        await engine.resume()
        assert [len(completions[0].tokens) for completions in await asyncio.gather(*tasks)] == [8, 8]
        assert await engine.partials() == {}

    @on_the_engines_loop
    async def test_an_urgent_request_goes_first_and_the_others_keep_their_tokens(self, engine):
        await engine.pause()
        slow = [ask(samples=8, seed=8 * index, max_tokens=900) for index in range(3)]
        tasks = [await submit(engine, request) for request in slow]
        await engine.resume()
        before = await pause_after(engine, slow[0], 2)
        urgent = ask(PROMPT[::-1], 12, max_tokens=3, urgent=True)
        answer = await submit(engine, urgent)
        await engine.resume()
        completions = await answer
        assert not any(task.done() for task in tasks)
        after = await pause_after(engine, slow[0], max(len(part.tokens) for part in before) + 8)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self.policy.assert_drew(urgent, completions)
        self.policy.assert_drew(slow[0], after)
        assert all(new.tokens[: len(old.tokens)] == old.tokens for old, new in zip(before, after, strict=True))

    @on_the_engines_loop
    async def test_cancelling_aborts_a_request(self, engine):
        request = ask(samples=16, max_tokens=900)
        before = await engine.tokens_generated()
        task = await submit(engine, request)
        await pause_after(engine, request, 1)
        task.cancel()
        await asyncio.wait([task])
        await engine.resume()
        again = Request(request.id, PROMPT[:5], (0,), Sampling(4))
        self.policy.assert_drew(again, await engine.generate(again))
        assert await engine.partials() == {}
        drawn = await engine.tokens_generated()
        await asyncio.sleep(0.1)
        assert await engine.tokens_generated() == drawn < before + 16 * 900

    @pytest.mark.parametrize(
        ("bad", "message"),
        [
            ({"prompt": (1, 260)}, "token id 260"),
            ({"prompt": (-1,)}, "token id -1"),
            ({"partial": (Completion((999,), (-1.0,), (0,)),)}, "token id 999"),
            ({"prompt": ()}, "empty"),
            ({"samples": 0}, "seed"),
            ({"max_tokens": 0}, "max_tokens"),
            ({"max_tokens": MAX_LENGTH}, "limit"),
            ({"temperature": math.nan}, "temperature"),
            ({"top_p": 0.0}, "top_p"),
            ({"stop_strings": ("",)}, "stop string"),
            ({"samples": 2, "partial": (Completion(),)}, "1 partial completions for 2 seeds"),
        ],
    )
    @on_the_engines_loop
    async def test_a_bad_request_is_refused_and_the_engine_lives_on(self, engine, bad, message):
        with pytest.raises(UsageError, match=message):
            await engine.generate(ask(**bad))
        assert len((await engine.generate(ask((1,), max_tokens=1)))[0].tokens) == 1
