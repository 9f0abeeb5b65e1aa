"""Images per second for the same five-member ensemble, with each tool in turn."""

import statistics
import time
from argparse import Namespace
from collections import defaultdict
from typing import Any

import torch

from benchmark.contenders import PEERS
from benchmark.measure import run_contender, show

# (images, epochs) on a CPU and on a GPU: under two minutes for the slowest tool.
WORK = {
    "fashion_lenet": {"cpu": (60_000, 1), "cuda": (60_000, 8)},
    "cifar_vgg": {"cpu": (5120, 1), "cuda": (50_000, 3)},
    "cifar_resnet": {"cpu": (1536, 1), "cuda": (50_000, 3)},
}


def main(options: Namespace) -> None:
    device = torch.device(options.device)
    for task in options.tasks:
        images, epochs = WORK[task][device.type]
        setups = [setup == "best" for setup in options.setups]
        entries = [("hatchrun", True), *((peer, x) for x in setups for peer in options.against)]
        if task == "cifar_resnet" and not all(setups):
            entries.insert(1, ("hatchrun at hatch_b's widths", True))
        results = defaultdict(list)
        for _ in range(options.rounds):
            for tool, tuned in entries:
                result = run_contender(
                    options,
                    tool=tool,
                    tuned=tuned,
                    task=task,
                    images=round(images * options.scale),
                    epochs=epochs,
                )
                results[tool, tuned].append(result)
        _report(task, results, device)


def _report(task: str, results: dict[tuple[str, bool], list[Any]], device: torch.device) -> None:
    rates = {entry: [r["images"] / r["seconds"] for r in runs] for entry, runs in results.items()}
    median = {entry: statistics.median(values) for entry, values in rates.items()}
    ours, first = median["hatchrun", True], results["hatchrun", True][0]
    rows = [
        {
            "tool": tool,
            "set-up": "default" if tool not in PEERS else "at its best" if tuned else "tutorial",
            "images/s": f"{median[tool, tuned]:,.0f}",
            "range": f"{min(rates[tool, tuned]):,.0f} to {max(rates[tool, tuned]):,.0f}",
            "hatchrun is": f"{ours / median[tool, tuned]:.2f}×",
            "peak MB": round(max(run["megabytes"] for run in runs)),
            **({"GPU MB": round(runs[0]["gpu_megabytes"])} if device.type == "cuda" else {}),
        }
        for (tool, tuned), runs in results.items()
    ]
    show(f"{task}: {first['images']:,} images a trial", rows)
    dtype = torch.bfloat16 if first["bf16"] else torch.float32
    peak, reached = _matmul_rate(device, dtype), 6 * first["multiply_adds"] * ours
    for best, name in ((True, "tool at its best"), (False, "tutorial set-up")):
        if rivals := [x for (tool, tuned), x in median.items() if tool in PEERS and tuned == best]:
            print(f"Against the fastest {name}: {ours / max(rivals):.2f}×.")
    print(
        f"hatchrun reaches {reached / peak:.0%} of the {peak / 1e9:,.0f} GFLOP/s at which this "
        f"device multiplies large {dtype} matrices."
    )


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
