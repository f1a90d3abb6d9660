"""One question for the judge, as a verifier."""

from collections.abc import Mapping, Sequence
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.rewards import answers
from olmo_rl.rewards.judge.client import JudgeClient, TooLong
from olmo_rl.rewards.judge.marks import read_mark
from olmo_rl.rewards.judge.prompts import placeholders, write_request
from olmo_rl.rewards.protocol import Attempt, Fault, GroupVerifier, Score
from olmo_rl.rewards.tasks import together

_BYTES_PER_TOKEN = 3
"""A first guess, since the judge's tokenizer is not ours. A request that the server refuses is shortened again."""
_NO_ROOM = Fault("The judge's prompt and the reference alone do not fit judge.context_tokens.")


class Judge(GroupVerifier):
    """Its score is the judge's mark divided by the highest that it may give."""

    decides_correct = False

    def __init__(self, name: str, client: JudgeClient, template: str, score_range: tuple[float, float]) -> None:
        if not client.settings.model:
            raise UsageError(f"The verifier '{name}' needs a judge. Set the reward's judge.model and judge.url.")
        self._client, self._template, self._score_range = client, template, score_range
        self._max_bytes = _BYTES_PER_TOKEN * (client.settings.context_tokens - client.settings.max_tokens)

    def check_row(self, ground_truth: Any, columns: Mapping[str, Any]) -> None:
        for name in placeholders(self._template) - {"prompt", "completion"}:
            if name == "ground_truth":
                if ground_truth in (None, "", [], [""], [None]):
                    raise ValueError("it shows the judge a reference, but the row has no ground truth.")
            elif name not in columns:
                raise ValueError(f"its judge_prompt has {{{name}}}, but there is no such column.")

    def check_machine(self) -> None:
        self._client.url()

    async def start(self) -> None:
        await self._client.start()

    async def verify_group(self, attempts: Sequence[Attempt]) -> list[Score | Fault]:
        return await together(self._verify, [(attempt,) for attempt in attempts])

    async def _verify(self, attempt: Attempt) -> Score | Fault:
        reply = answers.conclusion(attempt.tagged_completion)[0].strip()
        if not reply:  # It is empty, or its thinking never ends.
            return Score(0.0)
        request = write_request(self._template, self._score_range, attempt, reply, self._max_bytes)

        async def ask() -> Score | Fault:
            nonlocal request
            while request is not None:
                try:
                    return self._read(await self._client.complete(request), reply)
                except TooLong:
                    shorter = len(request.encode()) * 3 // 4
                    request = write_request(self._template, self._score_range, attempt, reply, shorter)
            return _NO_ROOM

        return _NO_ROOM if request is None else await self._client.service.ask(ask)

    def _read(self, verdict: str | Fault, reply: str) -> Score | Fault:
        if isinstance(verdict, Fault):
            return verdict
        try:
            return Score(read_mark(verdict, reply, self._score_range) / self._score_range[1])
        except ValueError as error:
            return Fault(f"The judge's reply ends {verdict[-200:]!r}, and {error}.")
