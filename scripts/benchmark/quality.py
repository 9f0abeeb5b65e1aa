"""Time to the test NLL of the paper's Deep Ensemble on FashionMNIST."""

import tempfile
from argparse import Namespace

import pandas as pd

from benchmark.measure import measure, run_contender, show

TARGET_NLL = 0.2196
# The least budget that is just enough on held-out images, and one with a margin.
COMMANDS = ("budget=0.18", "budget=0.2")


def main(options: Namespace) -> None:
    peer = run_contender(
        options,
        tool="torch-uncertainty",
        tuned=False,
        task="fashion_lenet",
        images=None,
        epochs=40,
        target_nll=TARGET_NLL,
    )
    name = f"torch-uncertainty, the paper's recipe, {peer['epochs']} of its 40 epochs"
    found = {name: (peer["nll"], peer["seconds"])}
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as root:
            typed = ["task=fashion_lenet", "recipe=fast", *command.split()]
            places = [f"data_dir={options.data_dir}", f"store_dir={root}/s", f"output_dir={root}/o"]
            seconds = measure(
                "hatchrun",
                *typed,
                *places,
                f"device={options.device}",
                f"train.precision={options.precision}",
            ).seconds
            nll = pd.read_csv(f"{root}/o/table1.csv")["nll"].item()
        found[f"hatchrun {' '.join(typed)}, the whole command"] = nll, seconds
    rows = [
        {
            "": name,
            "test NLL": f"{nll:.4f}",
            "reached": "yes" if nll <= TARGET_NLL else "no",
            "seconds": f"{seconds:.1f}",
            "sooner": f"{peer['seconds'] / seconds:.1f}×",
        }
        for name, (nll, seconds) in found.items()
    ]
    show(f"Time to NLL {TARGET_NLL}", rows)
