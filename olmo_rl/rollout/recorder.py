"""One episode as it is sampled: its tokens, turn by turn, in a form that can be saved at any moment."""

import dataclasses
from collections.abc import Sequence

from olmo_rl.chat.conversation import ConversationRenderer
from olmo_rl.envs.session import Response
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.store.packed import packed
from olmo_rl.types import ENV_FAULT, ENV_REWARD, Completion, Episode, Message, Prompt, Turn

_NO_TOKENS = Completion()


class EpisodeRecorder:
    """The record of one sample. It calls no engine and no environment: `GroupRollout` brings it their results.

    An episode is in one of three states, and `episode()` keeps which: its `reply` is being drawn, its `reply` is whole
    and waits for the environment, or it `is_over`. No method waits, so a save never finds it between two of them.
    """

    def __init__(self, seed: int, saved: Episode | None = None) -> None:
        self.seed = seed
        self.reply = _NO_TOKENS
        """The tokens so far of the turn under way."""
        self.turns: list[Turn] = []
        """The turns that the environment has answered."""
        self.transcript: list[Message] = []
        self.env_state: str | None = None
        self.is_over = False
        self._earlier = _NO_TOKENS  # What was sampled in `turns`. It has a `finish` once the episode is over.
        self._env_reward: float | None = None
        if saved is not None:
            self._restore(saved)

    @property
    def needs_tokens(self) -> bool:
        return not self.is_over and self.reply.finish is None

    @property
    def has_failed(self) -> bool:
        return bool(self.transcript) and self.transcript[-1]["role"] == ENV_FAULT

    @property
    def last_reply(self) -> Sequence[int]:
        """The tokens that verifiers grade."""
        if not self.is_over:
            return self.reply.tokens
        return self._earlier.tokens[len(self._earlier.tokens) - self.turns[-1].sampled :]

    def context(self, prompt: Prompt) -> list[int]:
        """What the model reads ahead of the turn under way."""
        context, taken = list(prompt.tokens), 0
        for turn in self.turns:
            context += self._earlier.tokens[taken : taken + turn.sampled]
            taken += turn.sampled
            if turn.kept is not None:
                del context[turn.kept :]
            context += turn.added
        return context

    def tokens_left(self, context_length: int, prompt: Prompt, budget: int) -> int:
        """Neither what is sampled, nor what the context gains after the prompt, may exceed the budget."""
        return budget - max(len(self._earlier.tokens), context_length - len(prompt.tokens))

    def add_response(
        self, response: Response, prompt: Prompt, chat: ConversationRenderer, settings: EnvSettings, budget: int
    ) -> None:
        """Closes the turn under way. The episode goes on if there is an answer, and room for another turn."""
        if response.reward is not None:
            self._env_reward = (self._env_reward or 0.0) + float(response.reward)
        sampled = len(self.reply.tokens)
        context = [*self.context(prompt), *self.reply.tokens]
        room = self.tokens_left(len(context) - sampled, prompt, budget) - sampled
        # At most half of the room goes to the answers, so that the model can still reply to them.
        limit = max(1, min(settings.max_output_tokens, room // (2 * max(1, len(response.answers)))))
        answers = [{**answer, "content": chat.plain.cut(answer["content"], limit)} for answer in response.answers]
        messages = [response.reply, *answers]
        if response.is_done or not answers or len(self.turns) + 1 >= settings.max_turns:
            self._end(messages)
            return

        turn = chat.turn(prompt.messages, self.transcript, messages, context, sampled)
        next_length = (len(context) if turn.kept is None else turn.kept) + len(turn.added)
        if room < 1 or self.tokens_left(next_length, prompt, budget) < 1:
            self.reply = dataclasses.replace(self.reply, finish="length")
            self._end(messages)
            return
        self._earlier = dataclasses.replace(_joined(self._earlier, self.reply), finish=None)
        self.reply = _NO_TOKENS
        self.turns.append(turn)
        self.transcript += messages
        self.env_state = response.state

    def fail(self, reply_text: str, cause: str) -> None:
        """The environment failed, so the episode ends with no reward."""
        self.reply = dataclasses.replace(self.reply, finish=self.reply.finish or "stop")
        self._end([{"role": "assistant", "content": reply_text}, {"role": ENV_FAULT, "content": cause}])

    def episode(self) -> Episode:
        """All that is known so far, but for a score."""
        if not self.turns:
            return Episode(self.reply, "", 0.0)
        return Episode(
            self._earlier if self.is_over else _joined(self._earlier, self.reply),
            text="",
            reward=0.0,
            parts={} if self._env_reward is None else {ENV_REWARD: self._env_reward},
            turns=tuple(self.turns),
            transcript=tuple(self.transcript),
            env_state=self.env_state,
        )

    def _end(self, messages: Sequence[Message]) -> None:
        self.turns.append(Turn(len(self.reply.tokens)))
        self.transcript += messages
        self._earlier, self.reply = _joined(self._earlier, self.reply), _NO_TOKENS
        self.env_state = None
        self.is_over = True

    def _restore(self, saved: Episode) -> None:
        whole = saved.completion
        if not saved.turns:
            self.reply = whole
            return
        self.turns, self.transcript = list(saved.turns), list(saved.transcript)
        self.env_state, self._env_reward = saved.env_state, saved.parts.get(ENV_REWARD)
        answered = sum(turn.sampled for turn in saved.turns)
        self.is_over = whole.finish is not None and answered == len(whole.tokens)
        if self.is_over:
            self._earlier = whole
        else:
            tokens, logprobs, versions, routes = whole.tokens, whole.logprobs, whole.versions, whole.routes
            self._earlier = Completion(
                tokens[:answered], logprobs[:answered], versions[:answered], None, routes[:answered]
            )
            self.reply = Completion(
                tokens[answered:], logprobs[answered:], versions[answered:], whole.finish, routes[answered:]
            )


def _joined(first: Completion, second: Completion) -> Completion:
    tokens, logprobs = (*first.tokens, *second.tokens), (*first.logprobs, *second.logprobs)
    routes = (*first.routes_of_all_tokens(), *second.routes) if second.routes else first.routes
    return packed(Completion(tokens, logprobs, (*first.versions, *second.versions), second.finish, routes))
