"""How full and how busy the learners' GPUs are."""

from typing import NamedTuple

import torch
from olmo_core.train.callbacks.speed_monitor import get_device_peak_flops_per_second

from olmo_rl import metric_names
from olmo_rl.learner.parallel import Ranks

_KNOWN_GPUS = ("A100", "H100", "B200", "B300", "RTX PRO 6000")
"""OLMo-core's table takes any other for an A100."""


class GpuReading(NamedTuple):
    name: str
    total_bytes: int
    peak_bytes: int
    """The most that tensors took since the last reading."""
    retries: int
    """How often since then the allocator found no room, and had to empty its cache."""


def read_gpu(device: torch.device) -> GpuReading | None:
    if device.type != "cuda":
        return None
    statistics, properties = torch.cuda.memory_stats(device), torch.cuda.get_device_properties(device)
    torch.cuda.reset_peak_memory_stats(device)
    torch.cuda.reset_accumulated_memory_stats(device)
    peak, retries = statistics["allocated_bytes.all.peak"], statistics["num_alloc_retries"]
    return GpuReading(properties.name, properties.total_memory, peak, retries)


def take_gpu_metrics(ranks: Ranks, seconds: float) -> dict[str, float]:
    """Since the last call, in which time the learners worked for `seconds`. Every rank calls it. A CPU has none."""
    flops, ranks.flops = ranks.flops, 0
    reading = read_gpu(ranks.device)
    if reading is None:
        return {}
    all_flops, peaks, retries = zip(
        *ranks.gather((float(flops), reading.peak_bytes, reading.retries), everyone=True), strict=True
    )
    metrics = {
        metric_names.GPU_PEAK_GIB: max(peaks) / 2**30,
        metric_names.GPU_PEAK_SHARE: max(peaks) / reading.total_bytes,
        metric_names.GPU_ALLOCATION_RETRIES: float(max(retries)),
    }
    name = reading.name.replace("H200", "H100")  # The same chip, with more memory.
    if any(known in name for known in _KNOWN_GPUS):
        peak_rate = get_device_peak_flops_per_second(name, using_half_precision=ranks.dtype == torch.bfloat16)
        if peak_rate is not None:
            metrics[metric_names.MFU] = sum(all_flops) / (len(all_flops) * peak_rate * seconds)
    return metrics
