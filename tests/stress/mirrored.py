"""A run with a mirror on a slow S3 server: `python -m tests.stress.mirrored [--kills N] [--outage SECONDS]`.

It is killed at random moments and loses its local disk each time. Then the server fails for a while.
"""

import argparse
import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import asynctensor as at
from benchmarks.slow_s3 import slow_s3
from tests.stores.servers import Proxy, Reply, options_for

RATE = 20e6  # bytes a second on each connection, so that several saves go by during a copy
ELEMENTS = 1_500_000


def start_state():
    return {"weights": np.arange(ELEMENTS, dtype=np.uint32), "noise": np.zeros(100)}


def train(state, step):
    state["weights"] *= 1664525
    state["weights"] += step
    state["noise"] += np.random.default_rng(step).random(100)


def checkpointer(folder, options):
    return at.Checkpointer(folder, keep=1, mirror=at.Checkpointer("s3://bucket/run", keep=2, storage_options=options))


def run_until_killed(folder, options):
    """Print the step that it resumes from, once that has proved to be the unbroken run's."""
    state, done = start_state(), 0
    with checkpointer(folder, options) as ckpt:
        if ckpt.steps():
            done, restored = ckpt.restore().result()
            for step in range(1, done + 1):
                train(state, step)
            assert all(np.array_equal(restored[name], state[name]) for name in state), done
            state = restored
        print(done, flush=True)
        for step in itertools.count(done + 1):
            train(state, step)
            ckpt.save(step, state).result()
            time.sleep(0.05)


def kill_repeatedly(folder, options, kills):
    """Gives the steps that the runs resumed from."""
    mirror = at.Checkpointer("s3://bucket/run", storage_options=options)
    command = [sys.executable, "-W", "error", "-m", __spec__.name, "--child", str(folder), json.dumps(options)]
    resumed = []
    for number in range(kills + 1):
        newest = max(mirror.steps(), default=0)
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
            try:
                resumed.append(int(child.stdout.readline()))
                assert resumed[-1] >= newest  # a commit may have been on its way
                while number == 0 and not mirror.steps() and child.poll() is None:
                    time.sleep(0.05)
                time.sleep(random.uniform(0, 2.5) if number < kills else 0)
                assert child.poll() is None
            finally:
                child.kill()
        shutil.rmtree(folder, ignore_errors=True)
    return resumed


def save_through_outage(folder, options, seconds):
    """Gives the seconds that each local save took, before the outage and during it."""
    state, steps = start_state(), itertools.count(10**6)

    def save_for(seconds):
        durations, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            began = time.monotonic()
            ckpt.save(next(steps), state).result().result()
            durations.append(time.monotonic() - began)
            assert len(list(Path(folder).glob("step-*"))) <= 3
            time.sleep(0.1)
        return durations

    server = SimpleNamespace(port=int(options["endpoint"].rpartition(":")[2]), options_for=options_for)
    with Proxy(server) as proxy, checkpointer(folder, options_for(proxy.server_port)) as ckpt:
        before = save_for(min(seconds, 10))
        proxy.meddle = lambda request: Reply(503)
        during = save_for(seconds)
        proxy.meddle = lambda request: None
    assert at.Checkpointer("s3://bucket/run", storage_options=options).steps()[-1] == next(steps) - 1
    return before, during


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--outage", type=float, default=60)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args(arguments)
    if arguments.child:
        run_until_killed(arguments.child[0], json.loads(arguments.child[1]))
    with tempfile.TemporaryDirectory() as scratch, slow_s3(RATE) as options:
        resumed = kill_repeatedly(Path(scratch, "killed"), options, arguments.kills)
        assert resumed[-1] > 0
        print("resumed bit for bit from steps", *resumed[1:])
        phases = save_through_outage(Path(scratch, "outage"), options, arguments.outage)
        for name, durations in zip(("before", "during"), phases, strict=True):
            median, longest = statistics.median(durations) * 1e3, max(durations) * 1e3
            print(f"{name} the outage: {len(durations)} local saves, median {median:.0f} ms, longest {longest:.0f} ms")


if __name__ == "__main__":
    main()
