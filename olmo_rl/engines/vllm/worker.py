"""What runs inside vLLM's workers: a gloo transfer, changes in place, and a record of what each update loads."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from olmo_rl.distributed.buckets import Bucket
from olmo_rl.distributed.transport import GlooReceiver, checksums
from olmo_rl.engines.updates.changes import apply_changes
from olmo_rl.engines.updates.parcels import Entry, Parcel, unpack
from olmo_rl.engines.vllm.lora_patches import patch_lora
from olmo_rl.processes.serving import own_address


@dataclass
class GlooInitInfo(WeightTransferInitInfo):
    master_address: str
    master_port: int
    world_size: int


class GlooTransfer(WeightTransferEngine):
    """vLLM's `nccl` transfer, message for message, over gloo."""

    init_info_cls = GlooInitInfo
    update_info_cls = NCCLWeightTransferUpdateInfo

    def init_transfer_engine(self, init_info: GlooInitInfo) -> None:
        self._receiver = GlooReceiver(**asdict(init_info), rank=1 + self.parallel_config.rank, address=own_address())

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: Any) -> None:
        self.model.load_weights(self._receiver.receive(**asdict(update_info)))

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        _refresh_tied_head(self.model, self.model_config)

    def shutdown(self) -> None:
        """The group ends with the process."""


WeightTransferEngineFactory.register_engine("gloo", GlooTransfer)
patch_lora()


def _refresh_tied_head(model: torch.nn.Module, model_config: Any) -> None:
    """Compiled CPU builds keep a repacked copy of a tied head, which loading leaves stale."""
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and model_config.hf_config.tie_word_embeddings:
            module.quant_method.process_weights_after_loading(module)


class _CopyBackwards(torch.overrides.TorchFunctionMode):
    """Inside, a model's loader fills the tensors that it is given from the model, and not the model from them.

    Only the loader knows where in a fused or padded parameter a checkpoint's tensor lies.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.copy_:
            parameter, given = args[:2]
            given.copy_(parameter)
            return parameter
        return function(*args, **(kwargs or {}))


class WorkerExtension:
    """Mixed into vLLM's worker. It sees what the model is given, whichever transfer brought it."""

    weight_transfer_engine: Any

    def record_loads(self, with_checksums: bool) -> None:
        model = self.weight_transfer_engine.model
        load_weights = self._unrecorded_load = model.load_weights
        self._loaded_parameters: set[str] = set()
        self._loaded_checksums: dict[str, int] = {}

        def recording_load(weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
            bucket = list(weights)
            if with_checksums:
                self._loaded_checksums |= checksums(bucket)
            loaded = load_weights(bucket)
            self._loaded_parameters |= loaded
            return loaded

        model.load_weights = recording_load

    @torch.no_grad()
    def apply_parcel(self, entries: list[Any], content: bytes) -> list[str]:
        def read(bucket: Bucket) -> None:
            with _CopyBackwards():
                self._unrecorded_load(bucket)

        transfer = self.weight_transfer_engine
        parcel = Parcel([Entry(*entry) for entry in entries], torch.frombuffer(bytearray(content), dtype=torch.uint8))
        wrong = apply_changes(unpack(parcel), read, self._unrecorded_load, transfer.device)
        _refresh_tied_head(transfer.model, transfer.model_config)
        return wrong

    def take_checksums(self) -> dict[str, int]:
        taken, self._loaded_checksums = self._loaded_checksums, {}
        return taken

    def take_stale_parameters(self) -> list[str]:
        """The parameters that nothing was loaded into since the last call. vLLM itself only logs them."""
        loaded, self._loaded_parameters = self._loaded_parameters, set()
        names: dict[int, list[str]] = {}
        for name, parameter in self.weight_transfer_engine.model.named_parameters(remove_duplicate=False):
            # Quantization adds parameters, such as `weight_scale`, that it computes and no update holds.
            if name.endswith(("weight", "bias")):
                names.setdefault(parameter.data_ptr(), []).append(name.replace(".base_layer.", "."))  # Under LoRA.
        return [aliases[0] for aliases in names.values() if loaded.isdisjoint(aliases)]
