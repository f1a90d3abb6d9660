"""The judge against vLLM's own server, with SmolLM2. So small a model judges badly: this is about the protocol."""

import contextlib
import json
import socket

import pytest

from olmo_rl import JudgeSettings, UsageError, VerifierConfig
from olmo_rl.nn.hub import model_folder
from olmo_rl.processes.child import Child
from olmo_rl.rewards.judge.client import JudgeClient
from olmo_rl.rewards.judge.prompts import write_request
from olmo_rl.rewards.protocol import Attempt
from olmo_rl.types import NO_VERDICT
from tests.engines import vllm_on_cpu
from tests.rewards.test_scorer import started

OWN_PROMPT = "Rate this reply.\n{completion}"


def chat_template():
    """The model keeps to the format only after examples, so its server's template shows it some."""
    turns = ""
    for reply, reason, mark in [("Blue.", "It is clear.", 8), ("No idea.", "It does not help.", 2), ("4", "Short.", 6)]:
        request = write_request(OWN_PROMPT, (1, 10), Attempt(""), reply, 9999)
        verdict = json.dumps({"REASONING": reason, "SCORE": mark})
        turns += f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{verdict}<|im_end|>\n"
    return turns + "<|im_start|>user\n{{ messages[0]['content'] }}<|im_end|>\n<|im_start|>assistant\n{{ '' }}"


@contextlib.contextmanager
def vllm_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ["--model", str(model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")), "--served-model-name", "smol"]
    arguments += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--max-model-len", "1100"]
    (folder / "template.jinja").write_text(chat_template())
    arguments += ["--chat-template", str(folder / "template.jinja")]
    for name, value in vllm_on_cpu.VLLM_ARGS.items():
        arguments.append("--" + name.replace("_", "-"))
        if value is not True:
            arguments.append(value if isinstance(value, str) else json.dumps(value))
    variables = vllm_on_cpu.ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    server = Child("vllm.entrypoints.openai.api_server", arguments=arguments, variables=variables, to_log=False)
    try:
        yield server, f"http://127.0.0.1:{port}/v1"
    finally:
        server.end()


@pytest.mark.full
@pytest.mark.timeout(900)
def test_smollm2_judges_through_vllm(monkeypatch, tmp_path):
    pytest.importorskip("vllm")
    exchanges = []
    complete = JudgeClient.complete

    async def recording(client, request):
        exchanges.append([request, "too long"])
        exchange = exchanges[-1]
        exchange[1] = await complete(client, request)
        print(len(request), repr(exchange[1]))
        return exchange[1]

    monkeypatch.setattr(JudgeClient, "complete", recording)
    own = {"mine": VerifierConfig(judge_prompt=OWN_PROMPT)}
    with vllm_server(tmp_path) as (server, url):
        judge = JudgeSettings("smol", url, max_tokens=40, attempts=1, outage_seconds=600)
        with started(verifiers=own, judge=judge) as session:
            episodes = session.score(["It is 12.", "I do not know.", "Paris"], ["mine"])
            episodes += session.score(["It is 12."], ["general-quality"])
            session.score(["word " * 700], ["general-quality_ref"], truth="Twelve eggs.")
            assert exchanges[4][1] == "too long" and exchanges[-1][1] != "too long"
            assert "Twelve eggs." in exchanges[-1][0]

            with started(judge=JudgeSettings("other", url)) as mistaken, pytest.raises(UsageError, match="404"):
                mistaken.score(["a"], ["general-quality"])
            server.end()
            [unjudged] = session.score(["It is 12."], ["mine"])
    assert (unjudged.masked, unjudged.fault) == (NO_VERDICT, "crash")
    scores = [episode.reward for episode in episodes if episode.has_reward]
    assert len(scores) >= 3 and all(0.1 <= score <= 1 for score in scores)
