"""Continuous batching: which samples run in the next forward pass, and what becomes of them. One thread uses it.

Nothing outlives the requests that it served, but for the turns of a session. So to any other request an idle scheduler
behaves like a new one.
"""

import numpy as np
import torch

from olmo_rl.engines.embedded.adapters import AdapterMix
from olmo_rl.engines.embedded.attention import Attention
from olmo_rl.engines.embedded.cache import PagedCache, pages_for
from olmo_rl.engines.embedded.decoder import CompiledDecoder
from olmo_rl.engines.embedded.model import Model
from olmo_rl.engines.embedded.parked import ParkedTurns
from olmo_rl.engines.embedded.rows import Job, Rows
from olmo_rl.engines.embedded.sampler import draw, uniforms
from olmo_rl.engines.embedded.stops import StopStrings
from olmo_rl.engines.protocol import CacheUse

PREFILL_TOKENS = 1024
"""The most prompt tokens in one pass. It bounds the activations, and the wait for a pause or for new weights."""
WORTH_WAITING = 8
"""A new row waits for the next pass if it can then share this many more tokens."""


class Scheduler:
    def __init__(self, model: Model, cache: PagedCache, stops: StopStrings, max_sequences: int) -> None:
        self.model, self.cache, self.stops = model, cache, stops
        self._decoder = CompiledDecoder.if_it_suits(model, cache)
        self.rows = Rows(max_sequences, cache)
        self.parked = ParkedTurns(cache)
        self.jobs: list[Job] = []
        """The unfinished jobs: urgent ones first, then by arrival."""
        self.version: int | None = None
        self.tokens_generated = 0
        self._fewest_free_pages, self._preemptions = cache.free_pages, 0

    def submit(self, job: Job) -> None:
        self.stops.watch(job.request.sampling.stop_strings)
        place = sum(other.request.urgent for other in self.jobs) if job.request.urgent else len(self.jobs)
        self.jobs.insert(place, job)
        self._return_if_finished(job)

    def abort(self, job: Job) -> None:
        for row in [row for row, (owner, _) in self.rows.samples.items() if owner is job]:
            self.rows.remove(row)
        if job in self.jobs:
            self.jobs.remove(job)

    def save_partials(self) -> None:
        for row in self.rows.samples:
            self.rows.save(row)

    def weights_changed(self, version: int | None) -> None:
        """None stands for the middle of an update, when no step may run."""
        self.version = version
        self.rows.stale[:] = self.rows.cached > 0
        self.parked.drop_all()

    def take_cache_use(self) -> CacheUse:
        use = CacheUse(1 - self._fewest_free_pages / len(self.cache.users), self._preemptions)
        self._fewest_free_pages, self._preemptions = self._available_pages, 0
        return use

    def step(self) -> None:
        """One forward pass: a token for each running sample, and a share of the prompts that are not yet cached."""
        assert self.version is not None
        rows = self.rows
        self._admit()
        running, counts = self._plan()
        while rows.pages_needed(running, counts) > self.cache.free_pages:
            if self.parked.drop_oldest():
                continue
            self._suspend_last()
            self._preemptions += 1
            running, counts = self._plan()
        starts = rows.cached[running]
        rows.extend(running, counts)
        self._fewest_free_pages = min(self._fewest_free_pages, self._available_pages)
        caught_up = rows.cached[running] == rows.length[running]
        logits = self._forward(running, starts, counts, caught_up)
        if not caught_up.any():
            return

        leaders = running[caught_up]
        logits_row = np.full(rows.count, -1)
        logits_row[leaders] = np.arange(len(leaders))
        drawing = rows.order[logits_row[rows.leader[rows.order]] >= 0]
        randoms = uniforms(rows.seed[drawing], rows.length[drawing] - rows.prompt_length[drawing])
        sources = logits_row[rows.leader[drawing]]
        tokens, logprobs = draw(
            logits, rows.temperature[leaders], rows.top_p[leaders], sources, randoms, rows.top_k[leaders]
        )
        self._note_top_tokens(drawing, logits, sources)
        if self.model.routes is not None:
            routes = torch.stack(self.model.routes, 1).byte().cpu().numpy()
            for row in drawing:
                rows.routes[row].append(routes[logits_row[rows.leader[row]]].tobytes())
        rows.append(drawing, tokens, logprobs, self.version)
        self.tokens_generated += len(tokens)
        self._retire(drawing, tokens)

    def _forward(self, running: np.ndarray, starts: np.ndarray, counts: np.ndarray, wanted: np.ndarray) -> torch.Tensor:
        """Computes `counts` tokens of each running row, and returns the logits after those of the `wanted` rows."""
        rows, device = self.rows, self.model.device
        own = [rows.samples[row][0].adapter for row in running]
        adapters = AdapterMix(self.model.adapter, own, np.repeat(np.arange(len(running)), counts))
        if self._decoder is not None and wanted.all() and self._decoder.can_take(starts, counts):
            return self._decoder.logits(rows.tokens[running, starts], starts, rows.table[running], adapters)
        attention = Attention(self.cache, self.model.heads, rows.table[running], starts, counts)
        inputs = torch.from_numpy(rows.tokens[running[attention.sequences], attention.positions]).to(device)
        return self.model.logits(inputs, attention, counts.cumsum()[wanted] - 1, adapters)

    def _note_top_tokens(self, drawing: np.ndarray, odds: torch.Tensor, sources: np.ndarray) -> None:
        """`odds` are what `draw` left in place of the logits, and `sources` has their row for each of `drawing`."""
        counts = self.rows.top_count[drawing]
        if not counts.any():
            return
        best = odds.topk(int(counts.max()))
        tokens = best.indices.int().cpu().numpy()
        logprobs = (best.values / odds.sum(1, keepdim=True)).log().cpu().numpy()
        for row, source, count in zip(drawing, sources, counts, strict=True):
            job, sample = self.rows.samples[row]
            if job.top_tokens is not None:
                job.top_tokens.note_draw(sample, tokens[source, :count], logprobs[source, :count])

    @property
    def _available_pages(self) -> int:
        """Parked turns give way to any sample that needs their pages."""
        return self.cache.free_pages + self.parked.spare_pages

    def _admit(self) -> None:
        """Gives rows to waiting jobs, in order. A group enters together, as far as it can, to share its prefill."""
        rows = self.rows
        for job in (job for job in self.jobs if job.waiting):
            indices = job.waiting[: rows.count]
            while job.request.urgent and not self._fits(job, indices) and not rows.urgent[rows.order[-1]]:
                self._suspend_last()
            if not self._fits(job, indices):
                return
            del job.waiting[: len(indices)]
            rows.add(job, indices)

    def _fits(self, job: Job, indices: list[int]) -> bool:
        rows = self.rows
        if not len(rows.order):
            return True
        if len(rows.order) + len(indices) > rows.count:
            return False
        leaders = rows.leaders
        promised = rows.pages_needed(leaders, rows.length[leaders] - rows.cached[leaders])
        # A spare page for each sample keeps the newcomer from being suspended again at once.
        own = sum(pages_for(len(job.completions[index].tokens)) + 1 for index in indices)
        return promised + len(rows.order) + pages_for(len(job.request.prompt)) + own <= self._available_pages

    def _suspend_last(self) -> None:
        """Makes room. The sample keeps its tokens, and its cache is computed again when it returns."""
        row = int(self.rows.order[-1])
        self.rows.save(row)
        job, index = self.rows.remove(row)
        job.waiting.insert(0, index)

    def _plan(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the next pass, and how many tokens each of them computes."""
        rows = self.rows
        leaders = rows.leaders
        counts = rows.length[leaders] - rows.cached[leaders]
        prefilling = (counts > 1) | (rows.cached[leaders] == 0)
        counts[prefilling] = 0
        budget = PREFILL_TOKENS
        for index in np.flatnonzero(prefilling):
            row = leaders[index]
            if not budget:
                break
            if not rows.cached[row]:
                fresh = ~rows.stale[leaders] & (rows.adapter[leaders] == rows.adapter[row])
                source, shared = rows.longest_match(row, leaders[fresh], rows.cached[leaders[fresh]])
                session = rows.samples[row][0].session
                pages, parked = self.parked.longest_match(session, rows.tokens[row, : rows.length[row] - 1])
                coming = leaders[fresh & prefilling & (counts > 0)]
                if rows.longest_match(row, coming, rows.length[coming])[1] >= max(shared, parked) + WORTH_WAITING:
                    continue
                if parked > shared:
                    rows.start_from(row, pages, parked)
                elif shared:
                    rows.branch(row, source, shared)
            counts[index] = min(rows.length[row] - rows.cached[row], budget)
            budget -= counts[index]
        # Like next to like, so that attention takes few calls.
        order = np.lexsort((rows.cached[leaders] + counts, counts > 1))
        order = order[counts[order] > 0]
        return leaders[order], counts[order]

    def _retire(self, drawing: np.ndarray, tokens: np.ndarray) -> None:
        rows = self.rows
        stopped = (rows.stop_tokens[drawing] == tokens[:, None]).any(1)
        for index in np.flatnonzero(rows.has_stop_strings[drawing] & self.stops.may_end[tokens] & ~stopped):
            row = drawing[index]
            strings = rows.samples[row][0].request.sampling.stop_strings
            stopped[index] = self.stops.found(strings, rows.tokens[row, rows.prompt_length[row] : rows.length[row]])
        for index in np.flatnonzero(stopped | (rows.length[drawing] == rows.limit[drawing])):
            rows.save(drawing[index], "stop" if stopped[index] else "length")
            self._park(drawing[index])
            self._return_if_finished(rows.remove(drawing[index])[0])

    def _park(self, row: int) -> None:
        rows = self.rows
        session, cached = rows.samples[row][0].session, rows.cached[row]
        if session is not None and cached and not rows.stale[row]:
            self.parked.park(session, rows.tokens[row, :cached], rows.table[row, : pages_for(cached)])

    def _return_if_finished(self, job: Job) -> None:
        if all(completion.finish for completion in job.completions):
            self.jobs.remove(job)
            top = job.top_tokens
            job.result.set_result(top.attach_to(job.completions) if top else tuple(job.completions))
