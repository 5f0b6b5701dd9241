"""Every format through the real pipeline."""

import hashlib
import io
import json
import zipfile

import numpy as np
import pytest
import torch

import asynctensor as at
from tests.support import GOLDEN, assert_same, pattern, to_numpy

EXPECTED = json.loads((GOLDEN / "expected.json").read_text())


def summary(array, lod):
    array = to_numpy(array)
    lod = lod and [list(level) for level in lod]
    return {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "lod": lod,
        "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
    }


def check_file(path, expected, place):
    with at.open(path) as file:
        found = {name: summary(array, file.info(name).lod) for name, array in file.stream(place, framework="tensor")}
    nameless = len(expected) > 1 and not any(each["name"] for each in expected)
    assert found == {
        str(index) if nameless else each["name"]: {key: value for key, value in each.items() if key != "name"}
        for index, each in enumerate(expected)
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_golden_files(name, place):
    check_file(GOLDEN / name, EXPECTED[name], place)


def test_what_load_returns():
    assert isinstance(at.load(GOLDEN / "npy/scalar.npy").result(), np.ndarray)
    assert at.load(GOLDEN / "npy/fortran.npy").result().flags.f_contiguous
    assert len(at.load((GOLDEN / "paddle/nameless.pdiparams").read_bytes()).result()) == 3
    nested = at.load(GOLDEN / "torch/nested.pt").result()
    assert (nested["epoch"], nested["best"], type(nested["history"])) == (7, None, list)
    assert at.load(GOLDEN / "paddle/lod2.pdtensor", framework="tensor").result().lod == ((0, 1, 3), (0, 2, 3, 6))


@pytest.mark.parametrize("style", ["zip", "legacy", "deflated"])
def test_torch_views_across_many_chunks(tmp_path, place, style, tiny_chunks):
    base, z = torch.randn(120, 100), torch.randn(40, 50, dtype=torch.complex64)
    tree = {
        "base": base,
        "t": base.T,
        "stepped": base[3::7, ::3],
        "column": base[:, 5],
        "expanded": base[2].expand(90, 100),
        "inner": base[:, :1].expand(120, 300),
        "windows": base.view(-1).unfold(0, 9, 4),
        "odd": base.view(-1).as_strided((5, 40, 3), (7, 11, 130), 2),
        "conj": z.conj(),
        "neg": z.clone().conj().imag,
    }
    file = io.BytesIO()
    torch.save(tree, file, _use_new_zipfile_serialization=style != "legacy")
    path = tmp_path / "any-name"
    path.write_bytes(file.getvalue())
    if style == "deflated":
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    back = at.load(path, place).result(60)
    with at.open(path) as opened:
        for name, tensor in tree.items():
            expected = tensor.resolve_conj().resolve_neg().numpy()
            assert_same(back[name], expected)
            assert_same(opened.read(name, np.s_[::-3], place).result(60), expected[::-3])


def test_sub_byte_types_load_as_packed_bytes():
    text = b'{"x":{"dtype":"F4","shape":[2,4],"data_offsets":[0,4]},'
    text += b'"y":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[4,7]}}'
    back = at.load(len(text).to_bytes(8, "little") + text + bytes(range(7))).result()
    assert (back["x"].tolist(), back["y"].tolist(), back["x"].dtype) == ([[0, 1], [2, 3]], [4, 5, 6], np.uint8)
    with pytest.raises(at.FormatError, match="unknown dtype 'F9'"):
        at.load(len(text).to_bytes(8, "little") + text.replace(b"F4", b"F9") + bytes(7)).result()


@pytest.mark.parametrize("direct_io", ["on", "off"])
def test_numpy_reads_our_npy(tmp_path, place, direct_io, tiny_chunks):
    at.configure(direct_io=direct_io)
    x = pattern((70, 90), "complex128").T
    at.save(at.tensor_copy(x, place).result(), tmp_path / "x.npy").result()
    assert_same(np.load(tmp_path / "x.npy"), x)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith((".pdtensor", ".pdiparams"))])
def test_paddle_files_are_written_byte_for_byte(name):
    file = io.BytesIO()
    at.save(at.load(GOLDEN / name, "sim:0").result(), file, format="paddle").result()
    assert file.getvalue() == (GOLDEN / name).read_bytes()


@pytest.mark.parametrize("direct_io", ["on", "off"])
def test_paddle_payloads_that_straddle_chunks(tmp_path, place, direct_io, tiny_chunks):
    at.configure(direct_io=direct_io)
    tree = [pattern(3, "int8"), pattern((70, 90), "float64").T, pattern(5000, "complex128")[::-1]]
    at.save(at.tensor_copy(tree, place).result(), tmp_path / "x.pdiparams", dtype="float32").result()
    tree[1] = tree[1].astype("float32")
    for actual, expected in zip(at.load(tmp_path / "x.pdiparams", place).result(), tree, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        ({"a": np.ones(1)}, {"format": "npy"}),
        (torch.ones(1).bfloat16(), {"format": "npy"}),
        (np.ones(1), {"format": "npy", "metadata": {"a": "b"}}),
        ({"a": np.ones(1), "step": 3}, {"format": "paddle"}),
        (np.ones((1,) * 10), {"format": "paddle"}),
        ([], {"format": "paddle"}),
    ],
)
def test_what_a_format_cannot_hold_is_refused_at_the_call(tmp_path, tree, options):
    with pytest.raises(at.FormatError):
        at.save(tree, tmp_path / "x", **options)
    assert list(tmp_path.iterdir()) == []
