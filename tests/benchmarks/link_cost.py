"""Time one rate of each link at step 1 and at step 10^9: python tests/benchmarks/link_cost.py"""

import time
import timeit
from functools import partial

from lrd import chain as links

FAR = 10**9
LINKS = [
    links.Constant(),
    links.Warmup(2 * FAR),
    links.MultiStep([FAR // 2, 2 * FAR]),
    links.Polynomial(2 * FAR, power=0.9),
    links.Exponential(0.5, every=FAR),
    links.Cosine(2 * FAR),
    links.CosineRestarts(1000, growth=2),
    links.InverseSqrt(),
    links.WarmupStableDecay(0, 2 * FAR, 2 * FAR),
    links.OneCycle(4 * FAR),
    links.Keyframes([[0, 1], "cos"], 2 * FAR),
    links.Torch("CyclicLR", [0.1, 1, 2000]),
]


def nanoseconds(rate, step: int) -> float:
    return timeit.timeit(partial(rate, step), timer=time.thread_time_ns, number=5000) / 5000


def main() -> None:
    print(f"{'ns per rate':16}{'step 1':>10}{'step 10^9':>12}")
    for link in LINKS:
        rate, _ = links.Chain([link], lr=0.1)._bind(None).segment(0)
        rounds = [(nanoseconds(rate, 1), nanoseconds(rate, FAR)) for _ in range(100)]  # in turn: load varies
        early, late = map(min, zip(*rounds, strict=True))
        print(f"{link.kind:16}{early:10.0f}{late:12.0f}")


if __name__ == "__main__":
    main()
