import asyncio
import functools
import json
import threading
from types import SimpleNamespace

import pytest

from olmo_rl import RewardConfig, UsageError, VerifierConfig
from olmo_rl.notices import NOTICE
from olmo_rl.rewards import functions
from olmo_rl.rewards.protocol import Attempt, Score, Unusable
from olmo_rl.rewards.verifiers import resolve
from olmo_rl.rollout.config import RolloutConfig
from olmo_rl.run.codec import decode, encode
from olmo_rl.types import NO_VERDICT
from tests.rewards.test_scorer import MINE, started


def row(verifier, ground_truth=None, **columns):
    return SimpleNamespace(where="a.csv, line 2", verifiers=[verifier], ground_truth=ground_truth, columns=columns)


def longer_than(limit):
    return lambda completion, ground_truth: len(completion) > limit


def test_closures_columns_and_named_parts(caplog):
    verifiers = {"long": VerifierConfig(longer_than(3), weight=0.5), "countdown": f"{MINE}:countdown"}
    caplog.set_level(NOTICE)
    with started(verifiers=verifiers) as session:
        episodes = session.score(["4+1+2", "7"], ["countdown_hard", "long"], columns={"nums": [1, 2, 4], "target": 7})
    assert [(episode.reward, episode.correct, episode.parts) for episode in episodes] == [
        (1.5, True, {"countdown": 1, "countdown/terms": 3, "long": 1}),
        (0, False, {"countdown": 0, "countdown/terms": 1, "long": 0}),
    ]
    assert caplog.text.count("name 'countdown_hard' are graded by 'countdown'") == 1


@pytest.mark.parametrize(
    "function, received",
    [
        (lambda text, truth, level: (truth, level), ("4", 2)),
        (lambda text, level: level, 2),
        (lambda text, answer: answer, "4"),
        (lambda text, answer, level: answer, "four"),
        (lambda text, level, ground_truth: (level, ground_truth), (2, "4")),
        (lambda text, truth, *, absent=7: absent, 7),
        (lambda completion, truth, **rest: sorted(rest), ["answer", "level", "messages", "truncated"]),
        (functools.partial(lambda factor, text, truth, level: factor * level, 5), 10),
    ],
)
def test_a_parameter_gets_the_column_of_its_name(function, received):
    columns = {"level": 2, "answer": "four"} | ({"completion": "x"} if isinstance(received, list) else {})
    assert functions.Function("f", function)(Attempt("text", "4", columns=columns)) == received


def test_what_a_verifier_may_return():
    function = functions.Function("f", longer_than(1))
    assert functions.as_verdict({"a": 1, "b": 0.5}, function) == Score(1.5, {"a": 1, "b": 0.5})
    for unusable in ("1", {}, {"a": "x"}, Score(1, {"a": float("nan")}), [1]):
        assert isinstance(functions.as_verdict(unusable, function), Unusable)


def test_a_verifier_object_has_many_groups_under_way_in_one_process():
    async def five_groups():
        return await asyncio.gather(*(session.group(["up", "down"], ["meeting"], truth=10) for _ in range(5)))

    with started(verifiers={"meeting": f"{MINE}:Meeting"}, workers=1, timeout=30) as session:
        for up, down in session.run(five_groups()):
            assert (up.reward, up.correct, up.parts) == (0.5, True, {"meeting": 0.5, "meeting/part": 2})
            assert (down.masked, down.fault) == (NO_VERDICT, "crash")
    with started(verifiers={"meeting": f"{MINE}:Meeting"}, concurrency=1, timeout=0.5) as session:
        assert session.score(["up", "up"], ["meeting"], truth=2)[0].fault == "timeout"


def test_rows_are_refused_at_load():
    config = RewardConfig(verifiers={"countdown": f"{MINE}:countdown"})
    for bad, message in [
        (row("countdown", nums=[1]), "parameter 'target', but there is no such column"),
        (row("ifeval", "[{'instruction_id': ['no:such'], 'kwargs': [None]}]"), "no:such"),
        (row("code", [{"input": "", "output": ""}]), "are for code_stdio"),
    ]:
        with pytest.raises(UsageError, match=f"a.csv, line 2: the verifier .* cannot grade it: .*{message}"):
            (config if bad.columns else RewardConfig()).check_rows([row("math", "1"), bad])


def test_code_stdio_never_becomes_code():
    for name in ("code_stdio", "Code-Stdio", "code_stdio_hard", "code/stdio"):
        assert resolve(name) == resolve(name, ["code"]) == "code_stdio"
    assert [resolve(name) for name in ("code_v2", "general_quality_ref")] == ["code", "general-quality_ref"]


def test_an_object_that_cannot_be_copied_is_refused():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="'v' runs in other processes, but cannot be copied"):
        RewardConfig(verifiers={"v": lambda completion, truth: lock.locked()}).build(1)


def test_a_stored_config_says_what_it_could_not_store():
    from tests.rewards import mine

    given = {"plain": mine.obey, "closure": longer_than(3), "object": mine.Meeting(), "callable": mine.Length()}
    stored = decode(json.loads(json.dumps(encode(RewardConfig(verifiers=given), RewardConfig))), RewardConfig)
    assert stored.verifiers["plain"] == "tests.rewards.mine:obey"
    stored.check(["math", "plain"])
    for name in ("closure", "object", "callable"):
        with pytest.raises(UsageError, match=f"'{name}' was an object of a script.*run that script.*--define {name}="):
            stored.check([name])


def test_a_resume_notices_another_closure_but_not_another_address():
    def fingerprint(function, **options):
        return RolloutConfig(rewards=RewardConfig(verifiers={"v": function}, **options)).reward_fingerprint()

    assert fingerprint(longer_than(3)) == fingerprint(longer_than(3), concurrency=2) != fingerprint(longer_than(4))
    assert fingerprint(lambda text, truth: 1) != fingerprint(lambda text, truth: 2)
