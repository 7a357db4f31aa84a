"""Runs the seeded mix: python -m tests.simulation --help."""

import argparse
import concurrent.futures
import functools
import gc
import logging
import os
import sys
import time
import traceback

from tests.simulation.mix import FEATURES, features_of, run_mix


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    add = parser.add_argument
    add("--seed", type=int, default=0, help="the first seed")
    add("--seeds", type=int, default=1, help="how many seeds to run")
    add("--placements", type=int, default=1000, help="for each seed")
    add("--only", nargs="*", choices=FEATURES, help="these features, whatever the seed")
    add("--without", nargs="*", choices=FEATURES, default=[], help="features to leave out")
    add("--workers", type=int, default=os.cpu_count())
    add("--log", choices=["info", "debug"], help="print what happens, with tracebacks")
    return parser.parse_args()


def run_seed(arguments, seed):
    """Returns the number of placements, whether the seed passed, and a report."""
    chosen = features_of(seed) if arguments.only is None else arguments.only
    features = [feature for feature in chosen if feature not in arguments.without]
    outcome = run_mix(seed, arguments.placements, features)
    report = (
        f"seed {seed} {'FAILED' if outcome.failure else 'passed'}: {outcome.placements} placements"
        f" and {outcome.evictions} evictions in {outcome.seconds:.0f} s, digest {outcome.digest}"
    )
    if failure := outcome.failure:
        lines = traceback.format_exception(failure) if arguments.log else [repr(failure)]
        if isinstance(failure, AssertionError) and failure.args and not arguments.log:
            lines = str(failure).splitlines()[:5]
        report += "".join(f"\n  {line}" for line in [f"with {' '.join(features)}", *lines])
    return outcome.placements, not failure, report


def main():
    arguments = parse_arguments()
    # The order of a set of strings decides some ties in the product.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    level = (arguments.log or "error").upper()
    logging.basicConfig(level=level, format="%(message)s", stream=sys.stdout)
    gc.freeze()
    gc.set_threshold(50_000)
    seeds = range(arguments.seed, arguments.seed + arguments.seeds)
    workers, started = min(arguments.workers, len(seeds)), time.perf_counter()
    total, failed = 0, []
    with concurrent.futures.ProcessPoolExecutor(workers) as pool:
        each_seed = map if workers == 1 else pool.map
        results = each_seed(functools.partial(run_seed, arguments), seeds)
        for seed, (placements, has_passed, report) in zip(seeds, results, strict=True):
            print(report, flush=True)
            total += placements
            if not has_passed:
                failed.append(str(seed))
    rate = total / (time.perf_counter() - started) / workers
    print(f"{total} placements, {rate:.0f} a second for each worker")
    if failed:
        sys.exit(f"failing seeds: {' '.join(failed)}")


if __name__ == "__main__":
    main()
