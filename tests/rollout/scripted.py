"""Rolling out one group on an engine that says what the test tells it to."""

import asyncio

from olmo_rl.engines.protocol import Sampling
from olmo_rl.rollout.group import GroupRollout
from olmo_rl.rollout.seeds import turn_seed
from olmo_rl.types import Completion, Episode, Prompt
from tests.rollout.workers import make_workers

QUESTION = ({"role": "user", "content": "Go."},)


class ScriptedEngine:
    """Sample i gives the replies of `scripts[i]` in turn, each closed by EOS unless a stop string closes it."""

    def __init__(self, scripts):
        self.replies = {
            turn_seed(seed, n): text for seed, script in enumerate(scripts) for n, text in enumerate(script)
        }
        self.requests = []
        self.tokenizer = None

    async def generate(self, request):
        self.requests.append(request)
        return tuple(self._reply(self.replies[seed], request.sampling) for seed in request.seeds)

    def _reply(self, text, sampling):
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        if not text.endswith(sampling.stop_strings):
            tokens.append(self.tokenizer.eos_token_id)
        finish = "stop" if len(tokens) <= sampling.max_tokens else "length"
        tokens = tuple(tokens[: sampling.max_tokens])
        return Completion(tokens, (-1.0,) * len(tokens), (0,) * len(tokens), finish)


class SaysYes:
    async def score(self, prompt, completions, texts):
        pairs = zip(completions, texts, strict=True)
        return tuple(Episode(completion, text, 100.0 * ("yes" in text), "yes" in text) for completion, text in pairs)


def roll_out(*scripts, max_tokens=1000, columns=None, verifiers=("math",), saved=(), **settings):
    """The finished `GroupRollout`, with its `result` and its `engine`."""
    engine = ScriptedEngine(scripts)
    workers = make_workers(engine, SaysYes(), **settings)
    renderer = workers.chat.renderer
    engine.tokenizer = renderer.tokenizer
    tokens = renderer.tokens(renderer.text(QUESTION))
    prompt = Prompt("row", tokens, "truth", verifiers, messages=QUESTION, columns=columns or {})
    sampling = Sampling(max_tokens, stop_tokens=(renderer.tokenizer.eos_token_id,))
    rollout = GroupRollout(workers, "group", prompt, tuple(range(len(scripts))), sampling, saved=saved)

    async def run():
        await workers.environments.start()
        try:
            return await rollout.run()
        finally:
            await workers.environments.close()

    rollout.result, rollout.engine = asyncio.run(run()), engine
    return rollout
