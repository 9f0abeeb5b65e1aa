"""Running a frozen trunk."""

import torch
from torch import Tensor, nn

from hatchrun.kernels.inference import for_inference
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.models.inspection import ModelInfo, fastest_memory_format
from hatchrun.models.reinit import clone
from hatchrun.utils.errors import HatchrunError


class TrunkRunner:
    """Runs a trunk without gradients, on whichever device its input is."""

    def __init__(self, trunk: nn.Module, example: Tensor, whole: ModelInfo, bf16: bool) -> None:
        self.trunk, self.example, self.model_info, self.bf16 = trunk, example, whole, bf16
        self._ready: dict[torch.device, tuple[nn.Module, torch.memory_format]] = {}

    def __getstate__(self) -> dict[str, object]:
        """A worker prepares the trunk again, for its own device."""
        return vars(self) | {"_ready": {}}

    def __call__(self, x: Tensor) -> Tensor:
        if x.device not in self._ready:
            self._ready[x.device] = self._prepared(x.device)
        trunk, memory_format = self._ready[x.device]
        kernels = matmul_settings(self.model_info, x.device)
        with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16, self.bf16), kernels:
            outputs = trunk(x.contiguous(memory_format=memory_format))
        if not torch.stack(outputs.aminmax()).isfinite().all():
            raise HatchrunError("The trunk's outputs are NaN or infinite.")
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))

    def _prepared(self, device: torch.device) -> tuple[nn.Module, torch.memory_format]:
        trunk = clone(self.trunk).eval()
        memory_format = fastest_memory_format(trunk, self.example)
        for module in trunk.modules() if self.bf16 else ():  # once, and not for each batch
            if not getattr(module, "track_running_stats", False):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.bfloat16()
        return for_inference(trunk.to(device), self.example.to(device), self.bf16), memory_format
