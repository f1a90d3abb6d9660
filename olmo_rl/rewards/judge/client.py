"""The connection to the judge, which all of a run's judge verifiers share."""

import asyncio
import importlib
import os
import re
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.rewards.outage import Service
from olmo_rl.rewards.protocol import Fault
from olmo_rl.rewards.settings import JudgeSettings, check_url

URL_VARIABLES = ("OLMO_RL_JUDGE_URL", "HOSTED_VLLM_API_BASE")
_TOO_LONG = re.compile(r"(?i)context[ _](length|size|window)|maximum model length|too (long|large)|max_model_len")


class TooLong(Exception):
    """The server says that the request does not fit its context."""


class JudgeClient:
    def __init__(self, settings: JudgeSettings) -> None:
        self.settings = settings
        self.service = Service(
            f"The judge {settings.model}",
            concurrency=settings.concurrency,
            attempts=settings.attempts,
            outage_seconds=settings.outage_seconds,
        )
        self._client: Any = None
        self._starting = asyncio.Lock()

    def url(self) -> str:
        if self.settings.url:
            return self.settings.url
        for variable in URL_VARIABLES:
            if url := os.environ.get(variable):
                check_url(variable, url)
                return url
        raise UsageError(
            f"The judge {self.settings.model} has no address. Set the reward's judge.url, or {URL_VARIABLES[0]}, to "
            "an OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1."
        )

    async def start(self) -> None:
        """Waits until the judge answers, and refuses a wrong key, path or model."""
        async with self._starting:
            if self._client is None:
                url = self.url()
                self._openai = await asyncio.to_thread(importlib.import_module, "openai")
                # Given no key, the client would send OPENAI_API_KEY to whatever server this is.
                key = os.environ.get(self.settings.api_key_env) or "none"
                self._client = self._openai.AsyncOpenAI(
                    base_url=url, api_key=key, timeout=self.settings.timeout, max_retries=0
                )
                await self.service.wait_until_up(self._probe)

    async def complete(self, request: str) -> str | Fault:
        """The judge's whole reply. Raises TooLong."""
        try:
            response = await self._send(request, self.settings.max_tokens, self.settings.timeout)
            choice = response.choices[0]
            if choice.finish_reason == "length":  # Its last mark may be one that it was only weighing.
                return Fault(f"Its reply was cut off at judge.max_tokens, which is {self.settings.max_tokens}.")
            return str(choice.message.content or "")
        except self._openai.APIStatusError as error:
            if error.status_code == 413 or (error.status_code in (400, 422) and _TOO_LONG.search(error.message)):
                raise TooLong from None
            return self._as_fault(error)
        except (self._openai.OpenAIError, TimeoutError) as error:
            return self._as_fault(error)
        except (AttributeError, LookupError, TypeError, ValueError):
            return Fault(f"What {self._client.base_url} sent is no chat completion.")

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def _send(self, request: str, max_tokens: int, timeout: float) -> Any:
        # The client's own limit is for each read, which a server that trickles would never reach.
        async with asyncio.timeout(timeout):
            return await self._client.chat.completions.create(
                model=self.settings.model,
                messages=[{"role": "user", "content": request}],
                max_completion_tokens=max_tokens,
                temperature=self.settings.temperature,
            )

    async def _probe(self) -> Fault | None:
        try:
            await self._send("Say yes.", 16, min(self.settings.timeout, max(self.settings.outage_seconds, 10)))
        except (self._openai.OpenAIError, TimeoutError, ValueError) as error:
            if getattr(error, "status_code", None) in (400, 401, 403, 404, 405):
                raise UsageError(
                    f"The judge refuses a request. {self._as_fault(error).reason} Check judge.model, judge.url (most "
                    f"end in /v1), and the key in {self.settings.api_key_env}."
                ) from None
            return self._as_fault(error)
        return None

    def _as_fault(self, error: Exception) -> Fault:
        address = self._client.base_url.copy_with(userinfo=b"")
        if isinstance(error, TimeoutError | self._openai.APITimeoutError):
            return Fault(f"{address} did not answer in time.", "timeout")
        is_down = isinstance(error, self._openai.APIConnectionError)
        return Fault(f"{address}: {str(error).rstrip('.'):.300}.", "crash" if is_down else "error")
