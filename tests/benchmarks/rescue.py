"""The held-out losses in docs/rescue.md: `python tests/benchmarks/rescue.py [--seeds 0 1 2] [--width 48]`.

Each seed takes about a minute. The exit status is 1 if a median misses its limit.
"""

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(1, str(Path(__file__).parents[1]))

import torch

from lrd_client import Rescue, attach
from support.tiny_gpt import Training

# trouble -> the run that it is measured against, and the limit
LIMITS = {
    "one NaN batch": ("clean", 1.01),
    "a corrupted weight": ("clean", 1.04),
    "50x rate for 30 steps": ("clean", 1.10),
    "50x rate for good": ("clean", 1.10),
    "changed data": ("unguarded", 1.02),
    "a burst of noise": ("unguarded", 1.02),
}


def measure(seed, steps, troubles, **shape):
    """For each trouble, the held-out loss of the clean, the unguarded and the rescued run."""
    calm = Training(seed, onset=steps * 9 // 20, **shape)
    calm.hook = attach(calm.optimizer, run="calm", rescue=Rescue(calm.model))
    # All share their first steps. A rescued run resumes early enough to have snapshots of its own.
    state = calm.train_to(calm.onset - 90).hook.state_dict()
    calm.hook.close()
    calm.hook = None
    early = calm.branch(None)
    clean = calm.train_to(calm.onset).branch(None).train_to(steps).held_out_loss()
    for trouble in troubles:
        unguarded, run = calm.branch(trouble), early.branch(trouble)
        if trouble == "one NaN batch":  # NaN weights stay NaN
            unguarded.train_to(calm.onset + 5)
        else:
            unguarded.train_to(steps)
        with attach(run.optimizer, run="calm", rescue=Rescue(run.model)) as run.hook:
            run.hook.load_state_dict(state)
            rescued = run.train_to(steps).held_out_loss()
        yield trouble, {"clean": clean, "unguarded": unguarded.held_out_loss(), "rescued": rescued}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--troubles", nargs="+", default=list(LIMITS), choices=list(LIMITS))
    parser.add_argument("--loud", action="store_true", help="print what rescue does")
    for name, default in {"steps": 800, "width": 48, "layers": 2, "batch": 16, "rate": 3e-3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = vars(parser.parse_args())
    logging.getLogger("lrd").setLevel(logging.INFO if options.pop("loud") else logging.ERROR)
    torch.set_num_threads(1)

    seeds = options.pop("seeds")
    results = [dict(measure(seed, **options)) for seed in seeds]
    print(f"{'median of the seeds':24}clean  unguarded  rescued  ratio  limit")
    missed = False
    for trouble in options["troubles"]:
        (against, limit), rows = LIMITS[trouble], [result[trouble] for result in results]
        clean, unguarded, rescued = (median(row[name] for row in rows) for name in rows[0])
        ratios = [row["rescued"] / row[against] for row in rows]
        missed |= not median(ratios) <= limit
        print(
            f"{trouble:24}{clean:5.3f}  {unguarded:9.3f}  {rescued:7.3f}  {median(ratios):5.3f}  "
            f"{limit:.2f} of {against:9}  (each seed: {', '.join(f'{ratio:.3f}' for ratio in ratios)})"
        )
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        for name in [name for name in os.environ if name.startswith("LRD_")]:
            del os.environ[name]
        os.environ["LRD_HOME"] = home
        sys.exit(main())
