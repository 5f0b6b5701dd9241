"""The limits hold for all the parts of a source together, and running out of memory fails the transfer."""

import io
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest

import asynctensor as at
from asynctensor._formats import limits
from asynctensor._formats.checkpoint import torch_dcp
from tests.support import run_python

STEPS = 100_000


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICKLE_STEPS", STEPS)


def index_of(folder, files):
    weight_map = {f"w{number}": name for number, name in enumerate(files)}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_the_headers_of_an_npz(small_budget):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (0,)}".ljust(STEPS // 2) + b"\n"
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(3):
            archive.writestr(f"{number}.npy", b"\x93NUMPY\x02\x00" + len(header).to_bytes(4, "little") + header)
    with pytest.raises(at.LimitError, match="steps"):
        at.load(file.getvalue()).result()


def test_the_arrays_of_an_npz(monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FREE_BYTES", 0)
    np.savez_compressed(file := io.BytesIO(), *[np.zeros(400_000, "uint8")] * 4)
    with pytest.raises(at.LimitError, match="expands"):
        at.load(file.getvalue()).result()


def test_the_pickles_of_shards(tmp_path, small_budget):
    for number in range(3):
        shard = {f"w{number}": np.ones(1), "junk": [None] * (STEPS // 2)}
        (tmp_path / f"{number}.bin").write_bytes(pickle.dumps(shard))
    index_of(tmp_path, ["0.bin"])
    assert list(at.load(tmp_path).result()) == ["w0"]
    index_of(tmp_path, ["0.bin", "1.bin", "2.bin"])
    with pytest.raises(at.LimitError, match="steps"):
        at.load(tmp_path).result()


def test_one_shard_under_many_names(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 10_000)
    at.save({f"w{number}": np.ones(1) for number in range(9)}, tmp_path / "shard").result()
    for number in range(9):
        (tmp_path / f"{number}.bin").symlink_to("shard")
    index_of(tmp_path, [f"{number}.bin" for number in range(9)])
    with pytest.raises(at.LimitError, match="bytes of headers in all"):
        at.load(tmp_path).result()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        (".metadata", b"\x80\x04(" + b"}" * 12 * STEPS + b"l."),
        ("dcp-metadata.json", b"[" + b"{}," * 12 * STEPS + b"0]"),
    ],
    ids=["PyTorch's", "ours"],
)
def test_the_metadata_of_a_distributed_checkpoint(tmp_path, small_budget, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(at.LimitError, match="steps"):
        at.load(tmp_path / name).result()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_values_of_a_distributed_checkpoint(tmp_path, small_budget):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    dcp.save({name: [None] * (STEPS // 2) for name in "abc"}, checkpoint_id=tmp_path)
    with pytest.raises(at.LimitError, match="steps"):
        at.load(tmp_path).result()


def test_the_data_of_1024_ranks_pays_for_their_metadata(monkeypatch):
    """With nothing for free, so it holds for any number of tensors."""
    torch = pytest.importorskip("torch")
    from torch.distributed.checkpoint import filesystem, metadata

    name, ranks = "optimizer.state.model.layers.10.self_attn.q_proj.weight.exp_avg_sq", range(1024)
    chunks = [metadata.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, 1])) for rank in ranks]
    item = metadata.TensorStorageMetadata(metadata.TensorProperties(torch.float32), torch.Size([1024, 1]), chunks)
    torch.save(torch.ones(1, 1), archive := io.BytesIO())
    where = {
        metadata.MetadataIndex(name, [rank, 0], rank): filesystem._StorageInfo(f"__{rank}_0.distcp", 0, archive.tell())
        for rank in ranks
    }
    data = pickle.dumps(metadata.Metadata({name: item}, None, where))
    monkeypatch.setattr(limits, "MAX_PICKLE_STEPS", 0)
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 0)
    budget = limits.Budget("folder", 1024 * archive.tell())
    budget.spend(header_bytes=len(data))
    assert len(torch_dcp.parse(data, "metadata", budget).items[name].chunks) == 1024


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's data")
def test_running_out_of_memory_fails_the_load(tmp_path):
    """The caps run out at the start of a thread, and in the middle of the pickle."""
    (tmp_path / ".metadata").write_bytes(b"\x80\x04(" + b"}" * 2_000_000 + b"l.")
    run_python(f"""
import os, resource, signal
import asynctensor as at
import asynctensor._io.sources.dcp_folder
for megabytes in (8, 17, 26, 45, 60):
    if not (child := os.fork()):
        signal.alarm(60)
        cap = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize() + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        try:
            at.load("{tmp_path}/.metadata").result()
        except MemoryError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, megabytes
""")
