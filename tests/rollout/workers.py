"""What a `GroupRollout` calls on, around any engine and scorer."""

from olmo_rl.chat.conversation import ConversationRenderer
from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.envs.environments import Environments
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.rollout.group import Workers


def make_workers(engine, scorer, tokenizer=None, template=None, max_length=10_000, **settings):
    settings = EnvSettings(**settings)
    renderer = PromptRenderer(tokenizer or load_tokenizer("tiny"), template)
    chat = ConversationRenderer(renderer, settings.tool_format, settings.describe_tools)
    return Workers(engine, scorer, Environments(settings), chat, max_length)
