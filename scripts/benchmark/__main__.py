import argparse
import os
import sys
from pathlib import Path

from benchmark import (
    commands,
    decisions,
    drift,
    methods,
    photos,
    pick,
    predict,
    quality,
    throughput,
    waits,
)
from benchmark.contenders import PEERS
from hatchrun.utils import machine

PARTS = {
    part.__name__.partition(".")[2]: part
    for part in (
        throughput,
        predict,
        methods,
        quality,
        photos,
        decisions,
        drift,
        pick,
        commands,
        waits,
    )
}
SETUPS = ("tutorial", "best")
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}

parser = argparse.ArgumentParser("scripts/bench", description="Time hatchrun on an idle machine.")
parser.add_argument(
    "part",
    nargs="?",
    default="throughput",
    choices=[*PARTS],
    help="the same ensemble with each tool (default); prediction; rival methods; time to a Deep "
    "Ensemble's NLL; the default on folders of photos; its rule for accepting, on few photos; "
    "its test for drift; picked labels against random ones; the commands after training; "
    "or the rest",
)
parser.add_argument("--tasks", nargs="+", default=[*throughput.WORK], choices=[*throughput.WORK])
parser.add_argument(
    "--rounds", type=int, default=2, help="how often the tools take turns, or `pick` draws"
)
parser.add_argument("--scale", type=float, default=1.0, help="multiplies the images trained on")
parser.add_argument("--against", nargs="*", default=PEERS, choices=PEERS, help="only these peers")
parser.add_argument("--setups", nargs="+", default=SETUPS, choices=SETUPS, help="of the peers")
parser.add_argument("--avx2", action="store_true", help="hold every tool to AVX2 and float32")
parser.add_argument("--loader-workers", type=int, default=min(12, max(0, machine.cores() - 4)))
parser.add_argument("--photos", metavar="DIR", nargs="+", type=Path, help="for the parts on photos")
parser.add_argument("--rivals", nargs="*", default=["probes"], choices=photos.RIVALS)
parser.add_argument("--split-seed", type=int, default=0)
parser.add_argument("--settings", metavar="KEY=VALUE", nargs="+", default=[], help="for `photos`")
parser.add_argument("--data-dir", default="data")
parser.add_argument("--device", default="auto")
options = parser.parse_args()
if options.part in ("photos", "decisions", "drift", "pick"):
    usual = photos.SETS if options.part == "photos" else photos.SETS[:1]
    options.photos = options.photos or [Path(options.data_dir, name) for name in usual]
    for folder in (each for each in options.photos if not each.is_dir()):
        parser.error(f"{folder} is missing. Put the set there, or name others with --photos.")
if options.part == "commands" and len(options.photos or []) != 2:
    parser.error("`commands` needs --photos TRAINING_FOLDER NEW_FOLDER.")
if options.avx2 and not AVX2.items() <= os.environ.items():  # PyTorch reads them as it loads
    os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
options.precision = "fp32" if options.avx2 else "auto"

device = machine.devices(options.device)[0]
options.device = str(device)
print(", ".join(f"{name} {value}" for name, value in machine.environment([device]).items()))
PARTS[options.part].main(options)
