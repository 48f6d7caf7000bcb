"""The held-out losses in docs/rescue.md: `python tests/benchmarks/rescue.py [--model llama] [--seeds 3 4 5]`.

Each seed takes about three minutes. The exit status is 1 if a median misses its limit. With `--healthy` it
lists which of health.py's real runs would be rewound.
"""

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(1, str(Path(__file__).parents[1]))

import health_runs
import torch

from lrd_client import Rescue, attach
from lrd_client._rescue.policy import Policy, Reading, Rewind
from support.tiny_gpt import GPT, Llama, Training

# trouble -> the run that it is measured against, and the limit
LIMITS = {
    "one NaN batch": ("clean", 1.01),
    "a corrupted weight": ("clean", 1.04),
    "50x rate for 30 steps": ("clean", 1.10),
    "50x rate for good": ("clean", 1.10),
    "changed data": ("unguarded", 1.02),
    "a burst of noise": ("unguarded", 1.02),
}
STEPS = 800
MODELS = {
    "gpt": {"model": GPT, "rate": 3e-3, "batch": 16, "onset": 360},
    "llama": {"model": Llama, "rate": 5e-3, "batch": 8, "onset": 313, "decay": STEPS},
}


def measure(seed, model, troubles):
    """For each trouble, the held-out loss of the clean, the unguarded and the rescued run."""
    calm = Training(seed, **MODELS[model])
    clean = calm.train_to(calm.onset).branch(None).train_to(STEPS).held_out_loss()
    for trouble in troubles:
        # NaN weights stay NaN, and are slow to train.
        unguarded = calm.branch(trouble).train_to(calm.onset + 5 if trouble == "one NaN batch" else STEPS)
        run = Training(seed, **MODELS[model]).branch(trouble)
        with attach(run.optimizer, run=trouble.replace(" ", "-"), rescue=Rescue(run.model)) as run.hook:
            rescued = run.train_to(STEPS).held_out_loss()
        yield trouble, {"clean": clean, "unguarded": unguarded.held_out_loss(), "rescued": rescued}


def count_rewinds(seeds):
    update = health_runs.update
    health_runs.update = lambda optimizer, loss, lr, *clip: (*update(optimizer, loss, lr, *clip), lr)
    for name, run in health_runs.HEALTHY.items():
        rewound = 0
        for seed in seeds:
            (policy := Policy(Rescue.snapshots, Rescue.every)).keep(0)
            readings = (Reading(step, *point) for step, point in enumerate(health_runs.train(run, seed)))
            orders = (order for reading in readings for order in policy.decide(reading.step + 1, reading))
            rewound += any(isinstance(order, Rewind) for order in orders)
        print(f"{name:34}{rewound} of {len(seeds)} rewound")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--troubles", nargs="+", default=list(LIMITS), choices=list(LIMITS))
    parser.add_argument("--loud", action="store_true", help="print what rescue does")
    parser.add_argument("--model", default="gpt", choices=list(MODELS))
    parser.add_argument("--healthy", action="store_true")
    options = vars(parser.parse_args())
    logging.getLogger("lrd").setLevel(logging.INFO if options.pop("loud") else logging.ERROR)
    torch.set_num_threads(1)

    seeds = options.pop("seeds")
    if options.pop("healthy"):
        return count_rewinds(seeds)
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
