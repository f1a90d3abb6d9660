"""Fills the score sheets of the requests that want more than their sampled tokens' log-probs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from olmo_rl.engines.embedded.rows import Job, Rows


class PromptSpan(NamedTuple):
    """Some prompt tokens that a pass can score."""

    job: Job
    positions: slice
    predictors: np.ndarray
    """For each, the index in the pass of the token before it."""


def prompt_spans(rows: Rows, running: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> list[PromptSpan]:
    """Of a pass in which each running row computes `counts` tokens after its first `starts`."""
    spans = []
    offsets = counts.cumsum() - counts
    firsts = np.maximum(starts + 1, rows.scored_from[running])
    ends = np.minimum(starts + counts + 1, rows.prompt_length[running])
    for index in np.flatnonzero(firsts < ends):
        predictors = np.arange(firsts[index], ends[index]) - 1 - starts[index] + offsets[index]
        spans.append(PromptSpan(rows.samples[running[index]][0], slice(firsts[index], ends[index]), predictors))
    return spans


def score_prompt(span: PromptSpan, logits: Tensor) -> None:
    """A prompt is scored at temperature 1."""
    sheet = span.job.scores
    assert sheet is not None
    table = logits.log_softmax(1)
    tokens = torch.tensor(span.job.request.prompt[span.positions], device=logits.device)
    sheet.prompt_logprobs[span.positions] = table.gather(1, tokens[:, None])[:, 0].cpu().numpy()
    if sheet.scoring.prompt_top:
        best = table.topk(sheet.scoring.prompt_top)
        sheet.prompt_top.tokens[span.positions] = best.indices.cpu().numpy()
        sheet.prompt_top.logprobs[span.positions] = best.values.cpu().numpy()


def score_draws(rows: Rows, drawing: np.ndarray, odds: Tensor, odds_rows: np.ndarray) -> None:
    """`odds` are what `draw` left in place of the logits, and `odds_rows` has the row of each of `drawing`."""
    asking = np.flatnonzero(rows.top_count[drawing])
    if not len(asking):
        return
    best = odds.topk(int(rows.top_count[drawing].max()))
    tokens = best.indices.int().cpu().numpy()
    logprobs = (best.values / odds.sum(1, keepdim=True)).log().cpu().numpy()
    for row, place in zip(drawing[asking], odds_rows[asking], strict=True):
        job, sample = rows.samples[row]
        assert job.scores is not None
        count = rows.top_count[row]
        job.scores.note_draw(sample, tokens[place, :count], logprobs[place, :count])
