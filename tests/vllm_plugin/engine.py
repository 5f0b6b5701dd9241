"""Builds vLLM's models on the CPU without an engine, which its package has no CPU kernels for.

As a program, it is one of two ranks: `python -m tests.vllm_plugin.engine RANK RENDEZVOUS MODEL ROOT PUBLISHED`.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_TARGET_DEVICE="cpu",
)

import torch
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import Worker

import asynctensor as at


def configure(model, load_format, **options):
    options = {"dtype": "bfloat16", "max_model_len": 64, "enforce_eager": True, "skip_tokenizer_init": True} | options
    return EngineArgs(model=str(model), load_format=load_format, **options).create_engine_config()


def join_ranks(config, rendezvous, rank=0, ranks=1):
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(ranks, rank, f"file://{rendezvous}", rank, "gloo")
        distributed.initialize_model_parallel(ranks, 1)


def load(config):
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def assert_same_parameters(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    assert sum(each.numel() for each in ours.values()) > 10_000
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


@contextmanager
def following(root, config, model):
    """Gives a function that makes one update, through the methods of vLLM's own worker."""
    transfer = WeightTransferConfig(backend="asynctensor")
    engine = WeightTransferEngineFactory.create_engine(transfer, config, torch.device("cpu"), model)
    worker = object.__new__(Worker)  # its constructor needs a GPU
    vars(worker).update(
        vllm_config=config,
        model_runner=mock.Mock(extensible_kv_cache=None),
        weight_transfer_engine=engine,
        _weight_update_active=False,
        _incomplete_weight_updates=set(),
        _weight_update_kv_cache_loan=ExitStack(),
        _kv_cache_reclaimable=False,
    )
    worker.init_weight_transfer_engine({"root": str(root)})

    def update(**wanted):
        worker.start_weight_update()
        worker.update_weights(wanted)
        worker.finish_weight_update()

    try:
        yield update
    finally:
        engine.shutdown()


def discard_weights(model):
    """What a level-2 sleep leaves."""
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)


def one_of_two_ranks(rank, rendezvous, model, root, published):
    default, ours = (configure(model, each, tensor_parallel_size=2) for each in ("auto", "asynctensor"))
    join_ranks(default, rendezvous, int(rank), 2)
    loaded = load(ours)
    nbytes = at.statistics().routes["file->cpu"]
    original = load(default)
    assert_same_parameters(loaded, original)
    with following(root, ours, loaded) as update:
        try:
            update(version=2 - int(rank), timeout=(0.1, 60)[int(rank)])  # the first rank waits in vain
        except (TimeoutError, at.AsyncTensorError):
            assert_same_parameters(loaded, original)
        else:
            raise AssertionError("one rank took an update without the other")
        update()
    assert_same_parameters(loaded, load(configure(published, "auto", tensor_parallel_size=2)))
    print(nbytes)


if __name__ == "__main__":
    one_of_two_ranks(*sys.argv[1:])
