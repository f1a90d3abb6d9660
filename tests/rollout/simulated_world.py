"""Engines, verifiers and environments that are slow, die and return late, on a virtual clock.

Every token that an engine draws gets a serial number, stored as its log-prob, so each can be followed to its end.
"""

import asyncio
import selectors
from types import SimpleNamespace

from olmo_rl import EnvStep
from olmo_rl.engines.protocol import CacheUse
from olmo_rl.envs.environments import Environments
from olmo_rl.envs.user_code import CallFailed
from olmo_rl.types import NO_VERDICT, Completion, Episode, Prompt

STOP = ord("$")


class VirtualLoop(asyncio.SelectorEventLoop):
    """Never sleeps: its clock jumps to the next timer. As the service's `BackgroundLoop`, it needs no thread."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        assert timeout is not None and self.now < 2000, "hang: the service waits for something that never comes"
        self.now += timeout
        return []

    def time(self):
        return self.now

    def run(self, coroutine):
        return self.run_until_complete(coroutine)

    def sleep(self, seconds):
        self.run(asyncio.sleep(seconds))


class World:
    def __init__(self, random):
        self.random = random
        self.contexts = []
        """By serial number: what the model had read when it drew that token."""
        self.alive = set()
        """The serial numbers of the tokens that must not be lost."""
        self.fault_rate = random.choice([0, 0.01, 0.03])

    def happens(self, times=1):
        return self.random.random() < times * self.fault_rate

    async def delay(self):
        await asyncio.sleep(self.random.choice([0, 0.05, 0.1, 0.2]) + 1.5 * self.happens(2))

    def draw(self, request, sample, version):
        tokens = (*sample.tokens, self.random.choice([STOP, ord("a"), ord("b")]))
        serial = len(self.contexts)
        self.contexts.append((*request.prompt, *tokens))
        self.alive.add(serial)
        finish = "stop" if tokens[-1] == STOP else "length" if len(tokens) >= request.sampling.max_tokens else None
        return Completion(tokens, (*sample.logprobs, float(serial)), (*sample.versions, version), finish)


class Engine:
    """Like the proxy of an engine in another process, it keeps the tokens that it saw when that process is lost."""

    def __init__(self, world):
        self.world, self.version, self.drawn, self.open = world, None, 0, {}
        self.running, self.closed = asyncio.Event(), asyncio.Event()
        self.running.set()
        self.is_lost = False

    async def start(self):
        await self.world.delay()

    async def generate(self, request):
        samples = self.open[request.id] = list(request.partial or [Completion()] * len(request.seeds))
        try:
            while not all(sample.finish for sample in samples):
                await self.world.delay()
                while not self.running.is_set():
                    await self.running.wait()
                if self.world.happens(0.3) and not self.is_lost:
                    self.is_lost = True
                    if self.world.random.random() < 0.5:
                        raise RuntimeError("it died")
                if self.is_lost or self.closed.is_set():
                    await asyncio.Event().wait()  # It froze.
                for index, sample in enumerate(samples):
                    if not sample.finish:
                        samples[index] = self.world.draw(request, sample, self.version)
                        self.drawn += 1
            await self.world.delay()  # The reply is on its way.
            return tuple(samples)
        finally:
            if not self.is_lost:
                del self.open[request.id]

    async def partials(self):
        await self._answer()
        return {name: tuple(samples) for name, samples in self.open.items()}

    async def pause(self):
        await self._answer()
        self.running.clear()

    async def resume(self):
        await self._answer()
        self.running.set()

    async def tokens_generated(self):
        await self._answer()
        return self.drawn

    async def cache_use(self):
        return CacheUse()

    async def close(self):
        self.closed.set()

    async def _answer(self):
        if self.is_lost:
            await self.closed.wait()


class Publisher:
    def publish(self, version, weights, engines, patience):
        for engine in engines:
            engine.version = version
        return [None] * len(engines)


class Scorer:
    def __init__(self, world):
        self.world = world

    async def score(self, prompt, completions, texts):
        await self.world.delay()
        episodes = []
        for completion, text in zip(completions, texts, strict=True):
            if self.world.happens(3):
                episodes.append(Episode(completion, text, 0.0, masked=NO_VERDICT, fault="crash"))
            else:
                reward = float(self.world.random.randrange(4))
                episodes.append(Episode(completion, text, reward, verifier_reward=reward))
        return tuple(episodes)

    async def start(self):
        await self.world.delay()

    async def close(self):
        pass


class Counter:
    """The nth turn earns n, so an episode's reward shows whether its state survived every restart."""

    def __init__(self):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        return EnvStep(str(self.turns), reward=self.turns, done=message["content"] == "b")


class SavingCounter(Counter):
    def save(self):
        return self.turns

    def restore(self, state):
        self.turns = state


class SlowEnvironments(Environments):
    """Runs the environments on the virtual loop, in place of threads."""

    def __init__(self, settings, world):
        super().__init__(settings)
        self.world = world

    def _new_caller(self):
        return SimpleNamespace(call=self._call, close=lambda: None)

    async def _call(self, function, seconds):
        await self.world.delay()
        if self.world.happens(0.3):
            raise CallFailed("it died")
        return function()


class Renderer:
    """A character is a token. The forgetful one shows only the first letter of earlier replies."""

    stop_strings, template = (), ""

    def __init__(self, is_forgetful):
        self.is_forgetful = is_forgetful
        self.tokenizer = SimpleNamespace(
            added_tokens_decoder={},
            eos_token=None,
            encode=lambda text, **_: list(map(ord, text)),
            decode=lambda ids, **_: "".join(map(chr, ids)),
        )

    def text(self, messages, where=""):
        return "".join(message["content"][: 1 if self.is_forgetful else None] + "$" for message in messages)

    def tokens(self, text):
        return tuple(map(ord, text))

    def stop_tokens(self, model_stops):
        return (STOP,)

    def reply_text(self, tokens, stop_tokens):
        return "".join(map(chr, tokens)).removesuffix("$")


class Dataset(list):
    max_prompt_tokens, fingerprint = 2, "simulated"

    def __init__(self, size, renderer):
        self.renderer = renderer
        for number in range(size):
            messages = ({"role": "user", "content": str(number)},)
            self.append(Prompt(str(number), renderer.tokens(renderer.text(messages)), messages=messages))

    def order(self, seed, epoch):
        return range(len(self))
