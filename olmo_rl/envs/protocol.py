"""What a user writes to give the policy a task of several turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from olmo_rl.types import Message


@dataclass(frozen=True)
class EnvStep:
    """An environment's answer to one reply of the policy.

    EnvStep("Too low.")               # the user's next message
    EnvStep(reward=1.0, done=True)    # the end of the episode
    """

    messages: str | Sequence[Message] = ()
    """What the policy reads next. A string is one message of the user. With none, and no tool's output, it is over."""
    reward: float = 0.0
    """Added to the episode's reward."""
    done: bool = False


class Env:
    """The state of one episode. Subclass it, or write any class with some of these methods, plain or `async`.

        class Countdown(Env):
            def __init__(self, start):  # the row's column `start`
                self.expected = start

            def step(self, message):
                self.expected -= 1
                if message["content"].strip() != str(self.expected):
                    return EnvStep(done=True)
                return EnvStep("And next?", reward=0.1)

    `__init__` and `reset` get the columns that they name, and `ground_truth` and `seed` if they name them.

    To resume an episode, its replies so far are played again to a new instance. An environment for which that is slow,
    or would end elsewhere, defines `save()`, which returns any JSON value, and `restore(state)`.
    """

    tools: Sequence[Callable[..., Any]] = ()
    """Typed functions that the policy may call, such as this object's own methods."""

    def reset(self) -> str | Sequence[Message] | None:
        """Starts the episode. What it returns follows the row's prompt, and must be the same for a whole group."""
        return None

    def step(self, message: Message) -> EnvStep:
        """Answers the policy's reply, `message["content"]`, after the tools that it called have run."""
        return EnvStep()

    def close(self) -> None:
        """Runs when the episode ends, however it does."""
