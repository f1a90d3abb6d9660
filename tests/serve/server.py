"""`olmo-rl serve` in real processes, and what its tests share."""

import contextlib
import os
import re
import signal

import httpx
import numpy as np
import tinker
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from olmo_rl.nn.hub import model_folder
from olmo_rl.types import Datum
from tests.jobs import Job, wait_until

KEY = "tml-for-tests"
ADAM = tinker.AdamParams(learning_rate=1e-2, eps=1e-6)
STEP = {"lr": 1e-2, "eps": 1e-6}
"""The same for a `Learner`."""


class Server(Job):
    def __init__(self, folder, *flags, model="tiny", environment=None, **options):
        self.folder, self.model = folder, model
        flags = ["--learner.precision=float32", "--engine.precision=float32", *flags]
        environment = {"OLMO_RL_API_KEY": KEY} | (environment or {})
        folder.with_name(f"{folder.name}.0.log").unlink(missing_ok=True)  # It has an earlier server's address.
        super().__init__(folder, "serve", model, "--port", 0, *flags, environment=environment, **options)

    def __enter__(self):
        def address():
            assert self.processes[0].is_alive(), self.output()
            return self._logs[0].exists() and re.search(r"TINKER_BASE_URL=(\S+) ", self.output())

        try:
            wait_until(address, timeout=200)
        except BaseException:
            self.kill()
            raise
        self.url = address()[1]
        return self

    def __exit__(self, kind, *_):
        statuses = self.stop()
        assert kind or not any(statuses), self.output()

    def stop(self):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGTERM)
        return self.wait(60)

    def connect(self, url=None):
        """Use it in a `with`, which ends its session."""
        return tinker.ServiceClient(base_url=url or self.url, api_key=KEY)

    @contextlib.contextmanager
    def raw(self):
        """For what the SDK would never send."""
        with httpx.Client(base_url=f"{self.url}/api/v1/", headers={"X-API-Key": KEY}, timeout=60) as client:
            yield client

    def checkpoint(self, path):
        model_id, kind, name = path.removeprefix("tinker://").split("/")
        return self.folder / "training_runs" / model_id.replace(":", ".") / kind / name

    def reference(self, path=None):
        """transformers' model, with a checkpoint's adapter applied by PEFT."""
        model = AutoModelForCausalLM.from_pretrained(model_folder(self.model), dtype=torch.float32)
        return (model if path is None else PeftModel.from_pretrained(model, self.checkpoint(path))).eval()


def random_data(seed, count=4, loss="cross_entropy"):
    """As `Learner` takes them."""
    random, data = np.random.default_rng(seed), []
    for _ in range(count):
        length = int(random.integers(3, 20))
        inputs = {"target_tokens": random.integers(3, 90, length)}
        if loss == "cross_entropy":
            inputs["weights"] = random.normal(size=length).astype("f4") * (np.arange(length) > 0)
        else:
            inputs["logprobs"] = random.uniform(-6, -4, length).astype("f4")
            inputs["advantages"] = random.normal(size=length).astype("f4")
        if loss == "gspo":
            inputs["sequence_ratio_mask"] = (np.arange(length) > 1).astype("f4")
        data.append(Datum(random.integers(3, 90, length).tolist(), inputs))
    return data


def for_the_sdk(data):
    converted = []
    for datum in data:
        inputs = {name: torch.as_tensor(values) for name, values in datum.loss_fn_inputs.items()}
        converted.append(tinker.Datum(tinker.ModelInput.from_ints(list(datum.model_input)), inputs))
    return converted


def logprobs_of(output):
    return [row["logprobs"].to_torch() for row in output.loss_fn_outputs]


def train(client, *seeds):
    """A step on each seed's data, all sent before any has ended."""
    futures = []
    for seed in seeds:
        futures += [client.forward_backward(for_the_sdk(random_data(seed)), "cross_entropy"), client.optim_step(ADAM)]
    return [future.result() for future in futures]


def probe(client):
    """Numbers that tell two sets of weights apart."""
    return torch.cat(logprobs_of(client.forward(for_the_sdk(random_data(99)), "cross_entropy").result()))


def sample(sampler, prompt, samples=1, *, options=None, **parameters):
    """Returns a future."""
    parameters = tinker.SamplingParams(**{"max_tokens": 8, "stop": []} | parameters)
    return sampler.sample(tinker.ModelInput.from_ints(list(prompt)), samples, parameters, **options or {})


@torch.no_grad()
def distributions(model, tokens, temperature=1.0):
    """Row i has the log-probs of what follows token i."""
    return (model(torch.tensor([list(tokens)])).logits[0] / temperature).log_softmax(-1)


def assert_drawn_from(model, prompt, response, temperature=1.0):
    for sequence in response.sequences:
        table = distributions(model, [*prompt, *sequence.tokens], temperature)[len(prompt) - 1 : -1]
        expected = table[range(len(table)), sequence.tokens]
        torch.testing.assert_close(torch.tensor(sequence.logprobs), expected, atol=2e-4, rtol=0)


def assert_scores_as(model, sampler):
    """The prompt's log-probs and both kinds of top-k, also where the prompt is cached by then."""
    prompt = list(range(3, 73))
    options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3, "topk_sample_logprobs": 4}
    beside = sample(sampler, prompt, max_tokens=30)
    futures = [sample(sampler, prompt, 2, temperature=0.7, options=options) for _ in range(2)]
    table = distributions(model, prompt)[:-1]
    expected = table[range(len(table)), prompt[1:]].numpy()
    for response in [future.result() for future in futures]:
        assert response.prompt_logprobs[0] is None and response.topk_prompt_logprobs[0] is None
        np.testing.assert_allclose(response.prompt_logprobs[1:], expected, atol=2e-4)
        _assert_top(response.topk_prompt_logprobs[1:], table, 3)
        assert_drawn_from(model, prompt, response, 0.7)
        for sequence in response.sequences:
            _assert_top(sequence.topk_logprobs, distributions(model, prompt + sequence.tokens, 0.7)[69:-1], 4)
    assert_drawn_from(model, prompt, beside.result())

    np.testing.assert_allclose(
        sampler.compute_logprobs(tinker.ModelInput.from_ints(prompt)).result()[1:], expected, atol=2e-4
    )
    last = sample(sampler, prompt, options={"include_prompt_logprobs": True, "prompt_logprobs_last_n": 5}).result()
    assert sampler.compute_logprobs(tinker.ModelInput.from_ints([3])).result() == [None]
    assert last.prompt_logprobs[:-5] == [None] * 65
    np.testing.assert_allclose(last.prompt_logprobs[-5:], expected[-5:], atol=2e-4)


def _assert_top(rows, table, count):
    tokens, logprobs = torch.tensor(rows, dtype=torch.float32).unbind(-1)
    torch.testing.assert_close(logprobs, table.topk(count).values, atol=2e-4, rtol=0)
    torch.testing.assert_close(logprobs, table.gather(1, tokens.long()), atol=2e-4, rtol=0)
