"""A reward model as a scorer: it reads a group at a time, on a thread of its own."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_tokenizer, model_folder
from olmo_rl.rewards.protocol import Attempt, GroupVerifier, Score, Unusable, Verdict
from olmo_rl.store.files import read_json

BATCH_TOKENS = 8192


class RewardModel(GroupVerifier):
    """Renders prompt and completion with the chat template in the model's folder, as its training pairs were."""

    decides_correct = False

    def __init__(self, name: str, device: str = "cpu") -> None:
        """Checks the model, but loads no weights."""
        fields = read_json(model_folder(name, weights=False) / "config.json")
        has_head = any(kind.endswith("ForSequenceClassification") for kind in fields.get("architectures") or [])
        if not has_head or (fields.get("num_labels") or len(fields.get("id2label") or range(2))) != 1:
            raise UsageError(
                f"'{name}' is not a reward model: it needs a ...ForSequenceClassification architecture with one "
                "label. `olmo-rl export` writes one from a run of the reward-model recipe."
            )
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"The reward model '{name}' cannot use the device '{device}': {error}") from None
        self._name = name
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="reward-model")

    async def start(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._load))

    async def verify_group(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        texts = [attempt.completion for attempt in attempts]
        scores = await asyncio.wrap_future(self._thread.submit(self._score, attempts[0].messages, texts))
        return [
            Score(score) if math.isfinite(score) else Unusable(f"The reward model '{self._name}' gave {score}.")
            for score in scores
        ]

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _load(self) -> None:
        from transformers import AutoModelForSequenceClassification

        tokenizer = load_tokenizer(self._name)
        if not tokenizer.chat_template:
            raise UsageError(f"The reward model '{self._name}' has no chat template. Add its chat_template.jinja.")
        self._renderer = PromptRenderer(tokenizer)
        dtype = torch.float32 if self._device.type == "cpu" else "auto"
        model = AutoModelForSequenceClassification.from_pretrained(model_folder(self._name), dtype=dtype)
        self._model = model.to(self._device).eval()

    @torch.inference_mode()
    def _score(self, messages: Sequence[Mapping[str, str]], texts: Sequence[str]) -> list[float]:
        tokens = {
            text: self._renderer.conversation([*messages, {"role": "assistant", "content": text}], self._name)
            for text in texts
        }
        pad = self._model.config.pad_token_id
        waiting = sorted(tokens, key=lambda text: -len(tokens[text]))
        scores: dict[str, float] = {}
        while waiting:
            width = len(tokens[waiting[0]])
            # Without a pad token, transformers cannot find the end of a shorter row.
            size = 1 if pad is None else max(1, BATCH_TOKENS // width)
            batch, waiting = waiting[:size], waiting[size:]
            ids = torch.tensor([[*tokens[text], *[pad] * (width - len(tokens[text]))] for text in batch])
            mask = torch.arange(width) < torch.tensor([len(tokens[text]) for text in batch])[:, None]
            output = self._model(input_ids=ids.to(self._device), attention_mask=mask.long().to(self._device))
            scores.update(zip(batch, output.logits[:, 0].tolist(), strict=True))
        return [scores[text] for text in texts]
