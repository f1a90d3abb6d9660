"""The two routes whose large arrays travel as protobuf: the data of a pass, its result, and samples."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from olmo_rl.engines.top_tokens import CompletionWithTop, TopTokens
from olmo_rl.errors import UsageError
from olmo_rl.learner.shared_base import PromptScores
from olmo_rl.serve.messages import not_served
from olmo_rl.serve.worker import PlainDatum
from olmo_rl.types import Completion

_DTYPES = {pb.DTYPE_FLOAT32: "<f4", pb.DTYPE_INT64: "<i8", pb.DTYPE_INT32: "<i4"}
_EMPTY_LOGPROB = -99999.0


def read_request(body: bytes) -> pb.ForwardBackwardRequest:
    try:
        return pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise UsageError("forward_backward takes a protobuf message. Use version 0.43 of the tinker SDK.") from None


def read_settings(request: pb.ForwardBackwardRequest) -> dict[str, float]:
    settings = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        if value.WhichOneof("value") != "number":
            raise not_served(f"Text as the loss setting '{name}'", "Give a number.")
        settings[name] = value.number
    return settings


def read_data(request: pb.ForwardBackwardRequest, most_mib: int) -> list[PlainDatum]:
    if request.head_losses or any(datum.head_loss_fn_inputs for datum in request.data):
        raise not_served("A loss on another head than the vocabulary's")
    cells = sum(abs(math.prod(tensor.shape)) for datum in request.data for tensor in datum.loss_fn_inputs.values())
    if max(request.ByteSize(), 4 * cells) > most_mib * 2**20:
        raise UsageError(f"With dense tensors, the call passes limits.request_mib, {most_mib} MiB. Send less at once.")
    data = []
    for index, datum in enumerate(request.data):
        for chunk in datum.model_input:
            if (kind := chunk.WhichOneof("chunk")) != "encoded_text":
                raise not_served(f"Datum {index}: a chunk of type '{kind}'", "The model reads only text.")
        try:
            tokens = np.frombuffer(b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), "<i4")
            data.append((tokens, {name: _read_tensor(tensor) for name, tensor in datum.loss_fn_inputs.items()}))
        except (ValueError, IndexError, KeyError) as error:
            raise UsageError(f"Datum {index}: a tensor's values do not fit its type or shape ({error}).") from None
    return data


def _read_tensor(tensor: pb.Tensor) -> np.ndarray:
    dtype, shape = _DTYPES[tensor.dtype], tuple(tensor.shape)
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(shape or -1)
    sparse = tensor.sparse_csr
    values = np.frombuffer(sparse.values, dtype)
    counts = np.diff(np.frombuffer(sparse.crow_indices, "<i8"))
    if counts.min() < 0 or counts.max() > len(values) or counts.sum() != len(values):
        raise ValueError("its rows do not add up to its values")
    dense = np.zeros(shape, dtype)
    dense[np.repeat(np.arange(len(dense)), counts), np.frombuffer(sparse.col_indices, "<i8")] = values
    return dense


def write_pass(logprobs: Sequence[np.ndarray], sums: Mapping[str, float]) -> bytes:
    # A metric's suffix tells the SDK how to join the chunks of a batch.
    output = pb.ForwardBackwardOutput(metrics={f"{name}:sum": value for name, value in sums.items()})
    output.loss_fn_output_type = "ArrayRecord"
    for values in logprobs:  # A record for each datum, since their rows may differ in width.
        content = values.astype("<f4").tobytes()
        offsets = np.array([0, len(content)], "<i8").tobytes()
        field = pb.BatchedTensor(data=content, offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=values.shape[1:])
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": field})
    return output.SerializeToString()


def write_samples(completions: Sequence[Completion], top_count: int) -> pb.SampleResponse:
    response = pb.SampleResponse()
    for completion in completions:
        sequence = response.sequences.add(
            stop_reason=pb.STOP_REASON_LENGTH if completion.truncated else pb.STOP_REASON_STOP,
            tokens=np.array(completion.tokens, "<i4").tobytes(),
            logprobs=np.array(completion.logprobs, "<f4").tobytes(),
        )
        if top_count and isinstance(completion, CompletionWithTop) and completion.top is not None:
            sequence.topk_sampled_logprobs.CopyFrom(_write_top(completion.top, top_count))
    return response


def add_prompt_scores(response: pb.SampleResponse, scores: PromptScores, first: int, with_logprobs: bool) -> None:
    """Positions before `first` were not scored."""
    is_scored = np.arange(len(scores.tokens)) >= first
    if with_logprobs:
        response.prompt_logprobs = np.where(is_scored, scores.logprobs[:, 0], np.nan).astype("<f4").tobytes()
    if count := scores.tokens.shape[1] - 1:
        top = TopTokens(scores.tokens[:, 1:], np.where(is_scored[:, None], scores.logprobs[:, 1:], -np.inf))
        response.topk_prompt_logprobs.CopyFrom(_write_top(top, count))


def _write_top(top: TopTokens, count: int) -> pb.TopkLogprobs:
    tokens, logprobs = top.tokens[:, :count], top.logprobs[:, :count]
    is_empty = np.isneginf(logprobs)
    return pb.TopkLogprobs(
        token_ids=np.where(is_empty, 0, tokens).astype("<i4").tobytes(),
        logprobs=np.where(is_empty, _EMPTY_LOGPROB, logprobs).astype("<f4").tobytes(),
        k=count,
        length=len(tokens),
    )
