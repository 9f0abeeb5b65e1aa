"""`hatchrun store`: what the store holds, and freeing its space."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from hatchrun.utils.errors import HatchrunError, suggest


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "hatchrun store",
        description="List the stored networks, or remove some. Run folders and saved ensembles "
        "do not need the store: a removed network only has to be trained again if it is wanted.",
    )
    parser.add_argument("action", nargs="?", choices=["list", "remove"], default="list")
    parser.add_argument("keys", metavar="KEY", nargs="*", help="a network's key, as listed")
    parser.add_argument("--store-dir", metavar="DIR", type=Path, default="outputs/store")
    parser.add_argument("--unused-for", metavar="DAYS", type=float, help="those not used since")
    parser.add_argument("--unfinished", action="store_true", help="those that were interrupted")
    parser.add_argument("--all", action="store_true")
    # Also accept `store_dir=DIR`, as the training command does.
    words = [f"--store-dir{x[9:]}" if x.startswith("store_dir=") else x for x in arguments]
    options = parser.parse_intermixed_args(words)
    choosing = options.keys or options.unfinished or options.unused_for is not None
    if options.action == "remove" and not (choosing or options.all):
        raise HatchrunError("Say what to remove: keys, --unused-for DAYS, --unfinished or --all.")

    from hatchrun.train.store import Store

    store = Store(options.store_dir.expanduser())
    entries = store.entries()
    keys = [entry.key for entry in entries]
    for key in set(options.keys) - set(keys):
        raise HatchrunError(f"{store.root} has no network {key}. {suggest(key, keys[:20])}")
    chosen = [
        entry
        for entry in entries
        if (not options.keys or entry.key in options.keys)
        and not (options.unfinished and entry.finished)
        and (options.unused_for is None or time.time() - entry.used >= options.unused_for * 86_400)
    ]
    if options.action == "remove":
        removed = [entry for entry in chosen if store.remove(entry.key)]
        if busy := len(chosen) - len(removed):
            print(f"Left {busy} that a running command needs.")
        chosen = removed
    for entry in chosen:
        used = time.strftime("%Y-%m-%d", time.localtime(entry.used))
        print(f"{entry.key}  {entry.size / 1e6:9.1f} MB  used {used}  {entry.about}")
    total = f"{len(chosen)} networks, {sum(entry.size for entry in chosen) / 1e6:,.1f} MB"
    print(f"Removed {total}" if options.action == "remove" else f"{total}, in {store.root}")
    return 0
