"""Fused attention beside PyTorch's `scaled_dot_product_attention`, on the CPU, in one run.

    python benchmarks/attention.py [LENGTH...]   forward, and forward with backward
    python benchmarks/attention.py cache         one query over a long cache
    python benchmarks/attention.py memory        the peak memory of 8,192 positions and 8 heads

Each side has its own layout, and the same number of threads (GINGHAM_THREADS). With --cpu-time the
clock is the process's, which suits one thread on a busy machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil

import gingham
from gingham import ops
from gingham.bench import stopwatch

LENGTHS = [128, 256, 512, 1024, 2048, 4096]
HEADS, DEPTH, TOKENS = 8, 64, 1024  # short sequences come in batches of so many tokens
ROUNDS, SECONDS = 3, 0.5

Call = Callable[[], Sequence[object]]


def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def ours(arrays: Sequence[np.ndarray], is_causal: bool, trains: bool) -> Call:
    def attend(q, k, v, upstream):
        y = ops.nn.dot_product_attention(q, k, v, is_causal=is_causal)
        return (ops.sum(y * upstream), y) if trains else [y]

    def train(*operands):
        gradients, y = gingham.grad(attend, (0, 1, 2), has_aux=True)(*operands)
        return [y, *gradients]

    step, tensors = gingham.jit(train if trains else attend), [*map(gingham.tensor, arrays)]
    return lambda: step(*tensors)


def theirs(arrays: Sequence[np.ndarray], is_causal: bool, trains: bool) -> Call:
    import torch

    *operands, upstream = (torch.tensor(x).transpose(1, 2).contiguous() for x in arrays)
    q, k, v = (x.requires_grad_(trains) for x in operands)

    def step() -> list[object]:
        y = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1]
        )
        gradients = torch.autograd.grad(y, operands, upstream) if trains else ()
        return [x.detach().transpose(1, 2) for x in (y, *gradients)]

    return step


def compare(name: str, calls: Sequence[Call], clock: stopwatch.Clock) -> float:
    """Prints a row, and returns PyTorch's time over ours."""
    for a, b in zip(*[call() for call in calls], strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), atol=1e-4)
    sides = [lambda call=call: stopwatch.timed(call, clock).seconds for call in calls]
    mine, peer = map(statistics.median, stopwatch.take_turns(sides, ROUNDS, SECONDS))
    print(f"{name:<36}{1e3 * mine:>12.3f}{1e3 * peer:>12.3f}{peer / mine:>8.2f}", flush=True)
    return peer / mine


def speed(lengths: Sequence[int], clock: stopwatch.Clock) -> None:
    for trains, title in (False, "forward"), (True, "forward and backward"):
        ratios = []
        for length in lengths:
            arrays = normal(*[(max(1, TOKENS // length), length, HEADS, DEPTH)] * 4)
            for is_causal in False, True:
                calls = [side(arrays, is_causal, trains) for side in (ours, theirs)]
                ratios.append(compare(f"{title}, {length}{', causal' * is_causal}", calls, clock))
        print(f"{title}: {statistics.geometric_mean(ratios):.2f} times as fast, geometric mean")


def cache(clock: stopwatch.Clock) -> None:
    for length in 256, 2048, 16384:
        for key_heads in HEADS, HEADS // 4:
            query, keys = (1, 1, HEADS, DEPTH), (1, length, key_heads, DEPTH)
            calls = [
                side(normal(query, keys, keys, query), False, False) for side in (ours, theirs)
            ]
            compare(f"{length} keys, {key_heads} key heads", calls, clock)


def memory() -> None:
    """The growth of the resident set, which a thread watches, from before there is any tensor."""
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lambda: ours(normal(*[(1, 8192, HEADS, DEPTH)] * 4), True, True)())
        while wait([run], 0.005).not_done:
            peak = max(peak, process.memory_info().rss)
        run.result()
    print(f"peak {peak / 1e6:.0f} MB, of which {before / 1e6:.0f} MB was Python and its imports")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", nargs="*", help="lengths, or cache, or memory")
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    with gingham.device("cpu") as cpu:
        if options.what == ["memory"]:
            return memory()
        import torch

        torch.set_num_threads(cpu.threads)
        print(f"{f'{cpu.threads} threads':<36}{'Gingham ms':>12}{'PyTorch ms':>12}{'ratio':>8}")
        clock = time.process_time if options.cpu_time else time.perf_counter
        if options.what == ["cache"]:
            return cache(clock)
        return speed([*map(int, options.what)] or LENGTHS, clock)


if __name__ == "__main__":
    main()
