"""What this machine offers: cores, memory, GPUs."""

import ctypes
import logging
import math
import platform
import re
import shutil
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import joblib
import psutil
import torch
from torch.backends.cpu import get_cpu_capability

from hatchrun import __version__
from hatchrun.utils.errors import HatchrunError, is_out_of_memory, warn_once

log = logging.getLogger(__name__)

CGROUP = Path("/sys/fs/cgroup")
ENOUGH_GPU_MEMORY = 2**32  # bytes; a GPU with less free is not used if another has twice as much


def cores() -> int:
    """The cores that this process may use, within any container's limit."""
    return joblib.cpu_count()


def free_memory() -> int:
    """In bytes, within any container's limit."""
    free = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, and v1
        with suppress(OSError, ValueError):  # the file says "max" if there is no limit
            free = min(free, int((CGROUP / limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def shared_memory() -> float:
    """The free bytes of shared memory. Docker's default is only 64 MB."""
    return shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else math.inf


def limit_threads() -> None:
    """Limit PyTorch's threads to the usable cores. In a container it counts all of the host's."""
    torch.set_num_threads(min(torch.get_num_threads(), cores()))


def devices(name: str) -> list[torch.device]:
    """The devices that `device=name` stands for. `auto` and `cuda` mean every GPU with room.

    The GPU with the most free memory comes first, and is the one used for scoring.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise HatchrunError(f"device={name} is not allowed: use auto, cpu, cuda or cuda:N.")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    found = [torch.device("cuda", index) for index in range(count)]
    free, faults = {}, []
    for device in [x for x in found if name in ("auto", "cuda", str(x))]:
        try:
            free[device] = _free_gpu_memory(device)
        except RuntimeError as error:
            cause = "it is full" if is_out_of_memory(error) else str(error).partition("\n")[0]
            if "no kernel image" in cause:
                cause = f"PyTorch {torch.__version__} has no kernels for it"
            faults.append(f"{device} cannot be used: {cause}.")
    if not free and name.startswith("cuda"):
        cause = " ".join(faults) or f"PyTorch finds {count} GPUs."
        raise HatchrunError(f"device={name}, but {cause} Use device=auto.")
    enough = min(ENOUGH_GPU_MEMORY, max(free.values(), default=0) / 2)
    faults += [
        f"{device} is nearly full, and is not used." for device in free if free[device] < enough
    ]
    if faults:
        warn_once(log, " ".join(faults) + ("" if free else " Using the CPU."))
    roomy = sorted((x for x in free if free[x] >= enough), key=lambda x: -free[x])
    return roomy or [torch.device("cpu")]


def _free_gpu_memory(device: torch.device) -> int:
    """The free bytes, plus those that this process has reserved. Raises if no kernel can run."""
    torch.ones(1, device=device).sum().item()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware supports bfloat16 natively. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # ATEN_CPU_CAPABILITY can restrict PyTorch to older instructions than the CPU has.
    return torch.cpu._is_avx512_bf16_supported() and get_cpu_capability() == "AVX512"


def has_avx2() -> bool:
    return get_cpu_capability() in ("AVX2", "AVX512")


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def retain_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel and faulting it in again.

    The change lasts for the life of the process, so it is made only in hatchrun's commands and
    workers, and never in a library user's process.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
        mallopt(arena_max, 1)  # per-thread arenas would still return their memory to the kernel


def release_freed_memory() -> None:
    """Return it after all, at the end of a step that needed much more than the next one will."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe(chosen: list[torch.device]) -> str:
    if chosen[0].type == "cuda":
        return ", ".join(f"{device} ({torch.cuda.get_device_name(device)})" for device in chosen)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"cpu ({model[1] if model else platform.machine()}, {cores()} cores)"


def environment(chosen: list[torch.device]) -> dict[str, str]:
    """Versions and hardware, for a run's record."""
    return {
        "hatchrun": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{package: version(package) for package in ("torchvision", "numpy")},
        "system": f"{platform.system()} {platform.machine()}",
        "device": describe(chosen),
    }
