"""Each rival method beside torch-uncertainty's at its best, on LeNet and FashionMNIST."""

from argparse import Namespace

from benchmark.measure import run_contender, show

METHODS = ("batch_ensemble", "mimo", "swag", "laplace")


def main(options: Namespace) -> None:
    rows = []
    for method in METHODS:
        ours, theirs = (
            run_contender(
                options,
                tool=tool,
                tuned=True,
                task="fashion_lenet",
                images=round(60_000 * options.scale),
                epochs=2,
                method=method,
            )["seconds"]
            for tool in ("hatchrun", "torch-uncertainty")
        )
        seconds = {"hatchrun": f"{ours:.1f} s", "torch-uncertainty": f"{theirs:.1f} s"}
        rows.append({"method": method, **seconds, "hatchrun is": f"{theirs / ours:.2f}×"})
    show("The same training with each", rows)
