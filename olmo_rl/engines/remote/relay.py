"""Publishing to many engines: only what changed, sent once, and passed from engine to engine."""

import asyncio
import functools
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from olmo_rl.engines.checks import check_weights
from olmo_rl.engines.patience import Patience
from olmo_rl.engines.remote.chain import Chain, ChainBroken, drop_silent_engines, with_each
from olmo_rl.engines.remote.proxy import RemoteEngine
from olmo_rl.engines.spec import EngineSpec
from olmo_rl.engines.updates.adapters import unmerged
from olmo_rl.engines.updates.changes import Change
from olmo_rl.engines.updates.direct import DirectPublisher
from olmo_rl.engines.updates.mirror import Mirror
from olmo_rl.engines.updates.parcels import pack
from olmo_rl.errors import RunError
from olmo_rl.types import Weights

log = logging.getLogger(__name__)

NCCL_ADVANTAGE = 16
"""How much faster NCCL is taken to be than the relay's TCP: InfiniBand's 25 GB/s against about 1.5."""


@dataclass(frozen=True)
class _Update:
    version: int
    shapes: dict[str, tuple[int, ...]]
    changes: list[Change]


class RelayPublisher:
    """Engines go on sampling while the learner gathers, and stand still only once changes have reached them.

    If a change cannot be delivered, or an engine does not then hold the learner's bits, those engines get the whole
    model directly, and so does every later update.
    """

    def __init__(self, spec: EngineSpec, address: str) -> None:
        self._spec = spec
        self._direct = DirectPublisher(spec.dtype, merges_adapters=spec.kind == "vllm")
        self._mirror: Mirror | None = Mirror(spec.dtype)
        self._chain = Chain(address)
        self._revision_held: weakref.WeakKeyDictionary[RemoteEngine, int] = weakref.WeakKeyDictionary()

    def publish(
        self, version: int, weights: Weights, engines: Sequence[RemoteEngine], patience: Patience
    ) -> list[BaseException | None]:
        mirror = self._mirror
        if mirror is None or not self._fits(weights):  # The engines refuse what does not fit.
            return self._direct.publish(version, weights, engines, patience)
        up_to_date = [engine for engine in engines if self._revision_held.get(engine) == mirror.revision]
        newcomers = [engine for engine in engines if engine not in up_to_date]
        changes = mirror.update(weights if self._spec.kind == "vllm" else unmerged(weights))

        left_over = []
        if self._is_worth_relaying(changes, mirror, len(up_to_date)):
            left_over += self._relay(_Update(version, mirror.shapes, changes), up_to_date, patience)
        else:
            left_over += up_to_date
        if self._spec.kind == "torch":
            left_over += self._relay(_Update(version, mirror.shapes, mirror.whole_model()), newcomers, patience)
        else:
            left_over += newcomers  # vLLM's own loading prepares a model, and checks that no parameter is left out.

        errors: dict[RemoteEngine, BaseException | None] = {}
        if left_over:
            errors.update(zip(left_over, self._direct.publish(version, mirror, left_over, patience), strict=True))
        for engine in engines:
            if engine.failure:
                errors[engine] = RunError(engine.failure)
            elif errors.get(engine) is None:
                self._revision_held[engine] = mirror.revision
        return [errors.get(engine) for engine in engines]

    def _fits(self, weights: Weights) -> bool:
        try:
            check_weights(weights.shapes, self._spec.hf_config)
        except ValueError:
            return False
        return True

    def _is_worth_relaying(self, changes: list[Change], mirror: Mirror, engines: int) -> bool:
        if self._spec.transport != "nccl":
            return True
        return sum(change.size for change in changes) * NCCL_ADVANTAGE < engines * mirror.size

    def _relay(self, update: _Update, engines: list[RemoteEngine], patience: Patience) -> list[RemoteEngine]:
        """Returns the living engines that still need the update."""
        if not engines:
            return []
        try:
            problems = asyncio.run_coroutine_threadsafe(self._send(update, engines, patience), engines[0].loop).result()
        except BaseException as error:
            for engine in engines:  # Half an update is no model at all.
                engine.loop.call_soon_threadsafe(engine.fail, f"lost a weight update: {error!r}")
            raise
        if problems and self._mirror is not None:
            self._mirror = None
            log.warning(
                "From now on each engine gets the whole model, as with engine.relay=false. %s",
                next(iter(problems.values())),
            )
        return [engine for engine in problems if not engine.failure]

    async def _send(self, update: _Update, engines: list[RemoteEngine], patience: Patience) -> dict[RemoteEngine, str]:
        """Returns why the update did not take, for each engine where it did not."""
        problems: dict[RemoteEngine, str] = {}
        begun: set[RemoteEngine] = set()

        async def begin(engine: RemoteEngine) -> None:
            if engine not in begun:
                begun.add(engine)
                await engine.call("begin_changes", update.version, update.shapes)

        async def apply(engine: RemoteEngine, is_last: bool) -> None:
            await begin(engine)
            if problem := await engine.call("apply_parcel"):
                problems[engine] = f"{engine.name} {problem}"
            elif is_last:
                await engine.call("finish_changes")

        # A frozen engine is best found while the others are still sampling.
        await drop_silent_engines(engines, patience)
        parcels, changes_left = pack(update.changes), len(update.changes)
        while changes_left:
            parcel = await asyncio.to_thread(next, parcels)
            changes_left -= len(parcel.entries)
            receivers = [engine for engine in engines if engine not in problems]
            try:
                await self._chain.deliver(parcel, receivers, patience)
            except ChainBroken as error:
                return dict.fromkeys(engines, f"The engines could not pass weights to each other. {error}")
            await with_each(receivers, functools.partial(apply, is_last=not changes_left), patience)

        if not update.changes:  # Only the version is new.
            await with_each(engines, begin, patience)
            await with_each(engines, lambda engine: engine.call("finish_changes"), patience)
        return problems
