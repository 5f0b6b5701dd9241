import argparse
import contextlib
import io
import pathlib
import struct
import zipfile
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch

from asynctensor._errors import ChecksumError, FormatError, LimitError
from tests.formats.pickles import fragment, legacy_torch, torch_tensor, unzipped, whole, zipped
from tests.formats.reading import Bytes, assert_same, load, stored_bytes, table_of, whole_table_of

SIX = np.arange(6, dtype="f4")


def saved(value, **options):
    output = io.BytesIO()
    torch.save(value, output, **options)
    return output.getvalue()


class Pipe(io.BytesIO):
    """Makes `zipfile` write a descriptor after each entry, as PyTorch does, but without its padding."""

    def seek(self, *args):
        raise OSError("not seekable")


WRITERS = {
    "zip": saved,
    "protocol 3": lambda value: saved(value, pickle_protocol=3),
    "protocol 4": lambda value: saved(value, pickle_protocol=4),
    "protocol 5": lambda value: saved(value, pickle_protocol=5),
    "pre-zip": lambda value: saved(value, _use_new_zipfile_serialization=False),
    "pre-zip, protocol 4": lambda value: saved(value, _use_new_zipfile_serialization=False, pickle_protocol=4),
    "protocol 0": lambda value: saved(value, pickle_protocol=0),
    "pre-zip, protocol 0": lambda value: saved(value, _use_new_zipfile_serialization=False, pickle_protocol=0),
    "pre-zip, protocol 1": lambda value: saved(value, _use_new_zipfile_serialization=False, pickle_protocol=1),
    "deflated": lambda value: zipped(unzipped(saved(value)), zipfile.ZIP_DEFLATED),
    "deflated, protocol 4": lambda value: zipped(unzipped(saved(value, pickle_protocol=4)), zipfile.ZIP_DEFLATED),
    "reordered": lambda value: zipped(dict(reversed(unzipped(saved(value)).items()))),
    "streamed": lambda value: zipped(unzipped(saved(value)), output=Pipe()),
    "zip64": lambda value: zipped(unzipped(saved(value)), zip64=True),
}


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


def as_numpy(tree):
    if isinstance(tree, torch.Tensor):
        return tree.detach().resolve_conj().resolve_neg().numpy().copy()
    if isinstance(tree, dict):
        return type(tree)({key: as_numpy(value) for key, value in tree.items()})
    return type(tree)(map(as_numpy, tree)) if isinstance(tree, list | tuple) else tree


def archive(root, storage=SIX, **more):
    return zipped({"a/data.pkl": whole(root), "a/data/0": storage.tobytes(), **more})


def test_views_of_shared_storage(write):
    base = torch.arange(120.0).reshape(4, 5, 6)
    waves = torch.complex(base, -2 * base)
    tagged = torch.ones(3)
    tagged.note = "kept nowhere"
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.note = 1
    tree = {
        "base": base,
        "tied": base,
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 3],
        "broadcast": base[2, 3].expand(4, 6),
        "overlapping": base.flatten().unfold(0, 7, 2),
        "ones": base.as_strided((1, 3, 1), (99999, 2, 12345), 5),
        "scalar": base[3, 4, 5],
        "empty": [base[:0], torch.empty(0, 3)],
        "conj": waves.conj()[1],
        "neg": waves.clone().conj().imag,
        "parameters": (torch.nn.Parameter(base[1]), parameter),
        "tagged": tagged,
    }
    assert_same(load(write(tree)), as_numpy(tree))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("writer", ["zip", "pre-zip"])
@pytest.mark.parametrize(
    "name",
    [
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128", "float4_e2m1fn_x2"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
    ],
)
def test_every_dtype(name, writer):
    raw = torch.arange(64, dtype=torch.uint8) % (2 if name == "bool" else 64)
    tensor = raw.view(getattr(torch, name))[1:]
    file = Bytes(WRITERS[writer](tensor))
    table = table_of(file)
    assert (table.names, table.dtypes[0].name, table.shapes) == ([""], name, [tensor.shape])
    assert stored_bytes(table, 0, file) == raw.numpy().tobytes()[tensor.itemsize :]


def test_a_training_checkpoint(write):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 7])
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    state["random"] = [torch.get_rng_state(), np.random.RandomState(0).get_state()]
    data = write(state)
    loaded = load(data)
    assert_same(loaded, as_numpy(state))
    assert_same(loaded["model"]._metadata, state["model"]._metadata)
    assert "optimizer.state.0.exp_avg" in table_of(data).names


def test_plain_values(write):
    kept = [None, True, -(2**200), 2**40, float("inf"), "é" * 500, b"\xff\0" * 300, b"", Counter("aab")]
    kept += [np.float32(1.5), np.int64(-3), np.bool_(True), np.asfortranarray(np.arange(600).reshape(20, 30))]
    kept += [np.arange(3), {(1, "a"): 1, None: 2, 0.5: 3, "k" * 300: 4}]
    changed = [
        (torch.Size([2, 3]), (2, 3)),
        (torch.device("cuda", 1), "cuda:1"),
        (torch.device("cpu"), "cpu"),
        (torch.bfloat16, "torch.bfloat16"),
        (np.dtype("f2"), "float16"),
        ({3}, [3]),
        (frozenset(["a"]), ["a"]),
        (bytearray(b"ab"), b"ab"),
        (1 + 2j, np.complex128(1 + 2j)),
        (np.str_("né"), "né"),
        ({np.int64(4): 1}, {4: 1}),
        (defaultdict(list, a=[1]), {"a": [1]}),
        (argparse.Namespace(lr=0.1, out=pathlib.PosixPath("/runs/a")), {"lr": 0.1, "out": "/runs/a"}),
    ]
    assert_same(load(write(kept + [before for before, _ in changed])), kept + [after for _, after in changed])


def test_only_a_plain_dict_of_names_has_no_tree():
    tensor = torch.ones(1)
    assert table_of(saved({"a.b": tensor})).tree is None
    for tree in ({1: tensor}, OrderedDict(a=tensor), {"a": tensor, "step": 1}, None):
        assert_same(load(saved(tree)), as_numpy(tree))


def test_a_storage_alone_is_a_vector():
    assert_same(load(saved(torch.tensor([1, 2], dtype=torch.uint8).untyped_storage())), np.array([1, 2], "u1"))


def test_big_endian_archive():
    tree = {"f": torch.arange(6.0).reshape(2, 3).T, "c": torch.tensor([1 + 2j]), "b": torch.ones(3, dtype=torch.int8)}
    entries = unzipped(saved(tree))
    entries["archive/byteorder"] = b"big"
    for name in ("archive/data/0", "archive/data/1"):
        entries[name] = np.frombuffer(entries[name], "u4").byteswap().tobytes()
    data = zipped(entries)
    assert_same(load(data), as_numpy(torch.load(io.BytesIO(data))))
    assert_same(load(data), as_numpy(tree))


def test_storage_view_of_early_versions():
    root = whole(torch_tensor((2,), (1,), offset=1, view=[("1", 2, 4)]))
    assert_same(load(legacy_torch(root, {"0": (6, SIX.tobytes())})), SIX[3:5])


def test_archive_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(torch.ones(2))
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load(data), np.ones(2, "f4"))


@pytest.mark.parametrize("writer", ["zip", "pre-zip"])
def test_reads_do_not_grow_with_the_tensors(writer):
    tree = {f"layer.{n}": torch.full((20_000 + n,), float(n)) for n in range(200)}
    file = Bytes(WRITERS[writer](tree))
    table_of(file)
    assert len(file.reads) <= 7
    assert sum(file.reads) < 50_000
    assert_same(load(file.data), as_numpy(tree))


def test_ten_gibibytes_are_tabled_from_a_few_kibibytes(tmp_path):
    path = tmp_path / "holes.pt"
    with torch._subclasses.FakeTensorMode():
        tree = {str(n): torch.empty(size, dtype=torch.uint8) for n, size in enumerate([5 << 30, 100, 5 << 30, 7])}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(tree, path)
    file = Bytes(np.memmap(path, mode="r"))
    table = table_of(file)
    assert len(file.reads) <= 3
    assert sum(file.reads) < 16_000
    reader = torch._C.PyTorchFileReader(str(path))
    assert table.offsets == [reader.get_record_offset(f"data/{n}") for n in range(4)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (lambda: torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "_rebuild_qtensor"),
        (lambda: torch.ones(2, device="meta"), "_rebuild_meta_tensor"),
        (lambda: {"type": torch.Tensor}, "the class or function 'torch.Tensor'"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "both give the name 'a.b'"),
    ],
)
def test_what_cannot_be_read_is_named(make, named):
    with pytest.raises(FormatError, match=named):
        whole_table_of(saved(make()))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_named():
    output = io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), output)
    with pytest.raises(FormatError, match="TorchScript"):
        table_of(output.getvalue())


@pytest.mark.parametrize(
    ("root", "message"),
    [
        (torch_tensor((1000, 1000), (1000, 1)), "tensor 'w'.* ends at byte 4000000 of a storage that has 24"),
        (torch_tensor((6,), (1,), offset=1), "ends at byte 28"),
        (torch_tensor((2,), (-1,), offset=3), "invalid offset or strides"),
        (torch_tensor((2, 3), (1,)), "invalid offset or strides"),
        (torch_tensor((-1,), (1,)), "whole numbers"),
        (torch_tensor((2,), (1,), count=7), "has 24 bytes, but its storage has 28"),
        (torch_tensor((2,), (1,), key="1"), "lacks the entry 'a/data/1'"),
        (torch_tensor((2,), (1,)) + torch_tensor((2,), (1,), count=2) + b"\x86", "both 24 and 8 bytes"),
    ],
)
def test_a_tensor_must_fit_its_storage(root, message):
    with pytest.raises(FormatError, match=message):
        table_of(archive(b"}" + fragment("w") + root + b"s"))


def test_a_broadcast_view_may_not_claim_terabytes():
    with pytest.raises(LimitError, match=r"tensor 'w', of shape \(1048576, 1048576\)"):
        table_of(saved({"w": torch.ones(1).expand(2**20, 2**20)}))
    with pytest.raises(LimitError, match="expands"):
        table_of(saved([torch.ones(1).expand(2**26)] * 100))
    assert table_of(saved(torch.ones(1).expand(4096, 4096))).details[0].strides == (0, 0)


def test_a_flipped_bit_in_the_pickle_is_noticed():
    with pytest.raises(ChecksumError, match=r"data\.pkl"):
        table_of(saved({"weight": torch.ones(2)}).replace(b"weight", b"veight"))


def test_no_flipped_bit_in_the_directory_moves_a_tensor():
    """Most offsets are worked out from the directory alone."""
    tree = [torch.arange(1.0, n) for n in (2, 10, 15)]
    data = saved(tree)
    for bit in range(8 * data.index(b"PK\1\2"), 8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(FormatError):
            assert_same(load(flipped), as_numpy(tree))


def with_directory_field(data, name, position, value):
    start = data.rindex(name.encode()) - 46 + position
    return data[:start] + struct.pack("<I", value) + data[start + 4 :]


def test_a_deflated_storage_is_checked_only_when_wanted():
    def deflated(count, storage):
        root = whole(torch_tensor((2,), (1,), count=count))
        return zipped({"a/data.pkl": root, "a/data/0": storage}, zipfile.ZIP_DEFLATED)

    for data, error in [
        (with_directory_field(deflated(6, bytes(1 << 20)), "a/data/0", 24, 24), "does not inflate to the 24 bytes"),
        (with_directory_field(deflated(6, bytes(20)), "a/data/0", 24, 24), "does not inflate to the 24 bytes"),
        (with_directory_field(deflated(6, bytes(24)), "a/data/0", 16, 1), "CRC-32"),
    ]:
        assert table_of(data).shapes == [(2,)]
        with pytest.raises(FormatError, match=error):
            load(data)


def test_limits_on_decompressed_size():
    noise = np.random.default_rng(0).bytes(3 << 20)
    data = zipped({"a/data.pkl": whole(torch_tensor((2,), (1,))), "a/data/0": noise}, zipfile.ZIP_DEFLATED)
    with pytest.raises(LimitError, match="expands a file of"):
        table_of(with_directory_field(data, "a/data/0", 24, 3_000_000_000))
    data = zipped({"a/data.pkl": noise}, zipfile.ZIP_DEFLATED)
    with pytest.raises(LimitError, match="has 200000000 bytes"):
        table_of(with_directory_field(data, "a/data.pkl", 24, 200_000_000))


def test_other_faults_of_an_archive():
    root = torch_tensor((6,), (1,))
    for data, message in [
        (zipped(unzipped(archive(root)), zipfile.ZIP_BZIP2), "compression method 12"),
        (with_directory_field(archive(root), "a/data/0", 8, 1), "encrypted"),
        (with_directory_field(archive(root), "a/data/0", 42, 0), "overlap"),
        (with_directory_field(archive(root), "a/data/0", 42, 200), "belong to no entry"),
        (archive(root, **{"a/byteorder": b"middle"}), "byte order"),
        (archive(root, **{"a/data/1": b""}).replace(b"a/data/1", b"a/data/0"), "same name"),
        (archive(root)[:-30], "truncated"),
    ]:
        with pytest.raises(FormatError, match=message):
            table_of(data)


def test_pre_zip_file_must_have_its_exact_length():
    data = WRITERS["pre-zip"](torch.ones(4))
    with pytest.raises(FormatError, match=f"ends at byte {len(data)}, but the data ends at byte {len(data) - 1}"):
        table_of(data[:-1])
    with pytest.raises(FormatError, match="several saves"):
        table_of(data + data)
