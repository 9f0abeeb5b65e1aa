"""What this machine offers: cores, memory, GPUs."""

import ctypes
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

from hatchrun import __version__
from hatchrun.utils.errors import HatchrunError

CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    """The cores that this process may use, within any container's limit."""
    return joblib.cpu_count()


def free_memory() -> int:
    """In bytes, within any container's limit."""
    free = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, and v1
        with suppress(OSError, ValueError):  # "max" means that there is none
            free = min(free, int((CGROUP / limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def shared_memory() -> float:
    """The bytes that processes can share. Docker's default is only 64 MB."""
    return shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else math.inf


def limit_threads() -> None:
    """PyTorch counts the host's cores, also in a container that may use only a few."""
    torch.set_num_threads(min(torch.get_num_threads(), cores()))


def devices(name: str) -> list[torch.device]:
    """The devices that `device=name` stands for. `auto` and `cuda` mean every GPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise HatchrunError(f"device={name} is not allowed: use auto, cpu, cuda or cuda:N.")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    found = [torch.device("cuda", index) for index in range(count)]
    if name in ("auto", "cpu"):
        return found or [torch.device("cpu")]
    chosen = [device for device in found if name in ("cuda", str(device))]
    if not chosen:
        raise HatchrunError(f"device={name}, but PyTorch finds {count} GPUs. Use device=auto.")
    return chosen


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel and faulting it in again.

    It lasts for the life of the process, so only hatchrun's own processes call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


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
