"""SIGKILL a writer at random moments: `python -m tests.stress.kills --kills N --seed S`."""

import argparse
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from itertools import count

import asynctensor as at
from tests.stress import scenarios
from tests.support import KIB


def write_until_killed(scenario, first, report):
    try:
        for version in count(first):
            scenario.write(scenario.state(version))
            os.write(report, b".")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kill_once(scenario, version, rng):
    """Gives the version found afterwards, and whether the one in flight had been committed."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        write_until_killed(scenario, version + 1, writing)
    os.close(writing)
    with open(reading, "rb", buffering=0) as reports:
        done = len(reports.read(1)) if rng.random() < 0.8 else 0  # mostly past start-up, in the steady state
        time.sleep(rng.uniform(0, 0.03))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the writer failed by itself"
        done += len(reports.read())
    found = scenario.read()
    assert found - (version + done) in (0, 1), f"version {version + done} was acknowledged, and {found} is stored"
    return found, found > version + done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    at.configure(chunk_bytes=256 * KIB)
    rng, outcomes = random.Random(options.seed), Counter()
    for index, kind in enumerate(scenarios.WRITERS):
        with tempfile.TemporaryDirectory() as folder:
            scenario, version = kind(folder), 0
            scenario.prepare()
            for _ in range(index, options.kills, len(scenarios.WRITERS)):
                version, is_new = kill_once(scenario, version, rng)
                outcomes["new" if is_new else "old"] += 1
    print(f"{outcomes.total()} kills: {outcomes['old']} left the old state whole, and {outcomes['new']} the new one")


if __name__ == "__main__":
    main()
