"""Print our time, the peer's and their ratio for every benchmark, and write them as JSON."""

import argparse
import importlib
import json
import os
import platform
from pathlib import Path

import jax

GROUPS = ("predictions", "simulations", "search", "real_data")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
parser.add_argument("--quick", action="store_true", help="fewer and smaller cases")
parser.add_argument("--json", type=Path, default=Path("benchmarks.json"))
options = parser.parse_args()

machine = {
    "system": platform.platform(),
    "cores": os.cpu_count(),
    "devices": [device.device_kind for device in jax.devices()],
    "python": platform.python_version(),
    "jax": jax.__version__,
}
print(machine)
print("| work | ours | peer | ratio | target | accuracy |\n|---|---|---|---|---|---|")
results = []
for group in options.only:
    for row in importlib.import_module(f"benchmarks.{group}").rows(options.quick):
        ratio = row["peer"] / row["ours"]
        met = bool(ratio >= row["target"])
        results.append(row | {"group": group, "ratio": ratio, "met": met})
        print(
            f"| {row['work']} | {row['ours']:.3g} s | {row['peer']:.3g} s, {row['peer_name']} "
            f"| {ratio:.3g} | {row['target']:.3g}{'' if met else ', missed'} | {row['accuracy']} |",
            flush=True,
        )
    options.json.write_text(json.dumps({"machine": machine, "rows": results}, indent=1))
