"""Ranks on gloo that are forked, so that they share one import."""

import multiprocessing
import os
import tempfile
import time

import torch.distributed as dist


def _rank(rank, ranks, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    function(*arguments)


def run(ranks, function, *arguments):
    """Gives the ranks' exit codes, as a set."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        processes = [fork.Process(target=_rank, args=(at, ranks, folder, function, arguments)) for at in range(ranks)]
        for each in processes:
            each.start()
        deadline = time.monotonic() + 150
        for each in processes:
            each.join(max(0, deadline - time.monotonic()))
        codes = {each.exitcode for each in processes}
        for each in processes:
            each.kill()
    assert None not in codes, "a rank hung"
    return codes
