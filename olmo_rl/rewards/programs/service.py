"""A remote service that runs programs, in open-instruct's protocol."""

import asyncio
import json
import re
from typing import Any

from olmo_rl.rewards.outage import Service
from olmo_rl.rewards.programs.grader import score_outcomes
from olmo_rl.rewards.protocol import Fault, Score
from olmo_rl.rewards.settings import CodeSettings
from olmo_rl.sandbox.runner import Outcome

OUTAGE_SECONDS = 900.0
_CONCURRENCY = 64
_ATTEMPTS = 4


class CodeService:
    def __init__(self, kind: str, settings: CodeSettings) -> None:
        import httpx

        self._settings = settings
        base = re.sub(r"(/test_program(_stdio)?)?/*$", "", str(settings.url), count=1)
        self._url = base + {"code": "/test_program", "code_stdio": "/test_program_stdio"}[kind]
        self._client = httpx.AsyncClient(timeout=None, headers={"Content-Type": "application/json"})
        self._errors = (httpx.HTTPError, ValueError, LookupError, TypeError)
        self._service = Service(
            "The code service", concurrency=_CONCURRENCY, attempts=_ATTEMPTS, outage_seconds=OUTAGE_SECONDS
        )

    async def grade(self, program: str, tests: list[Any]) -> Score | Fault:
        # As ASCII, since some rows hold lone surrogates.
        body = json.dumps({"program": program, "tests": tests, "max_execution_time": self._settings.cpu_seconds})
        return await self._service.ask(lambda: self._post(body, len(tests)))

    async def close(self) -> None:
        await self._client.aclose()

    async def _post(self, body: str, tests: int) -> Score | Fault:
        try:
            async with asyncio.timeout(30 + 2 * tests * self._settings.cpu_seconds):
                response = await self._client.post(self._url, content=body)
            reply = response.raise_for_status().json()
            results = reply["results"]
            if not isinstance(results, list) or len(results) > tests:
                raise ValueError(f"It sent {results!r:.60} for {tests} tests")
            runtimes = reply["runtimes"] if self._settings.time_penalty else [0] * len(results)
            # It marks kinds of failure with negative numbers, and may stop at the first.
            outcomes = [Outcome(result == 1, max(0, runtimes[place])) for place, result in enumerate(results)]
        except TimeoutError:
            return Fault(f"{self._url} did not answer in time.", "timeout")
        except self._errors as error:
            return Fault(f"{self._url}: {error!r:.300}.")
        return score_outcomes(outcomes, tests, self._settings)
