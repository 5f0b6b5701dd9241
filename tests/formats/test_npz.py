import io
import zipfile

import numpy as np
import pytest

import asynctensor as at
from asynctensor._cli import main
from tests.formats.pickles import unzipped, zipped
from tests.formats.reading import Bytes, assert_same, table_of

GRID = np.arange(600, dtype="f4").reshape(20, 30)
writers = pytest.mark.parametrize("write", [np.savez, np.savez_compressed])


def saved(write, *arrays, **named):
    write(output := io.BytesIO(), *arrays, **named)
    return output.getvalue()


@writers
def test_it_loads_as_in_numpy(write):
    arrays = {
        "layer/w": GRID,
        "fortran": np.asfortranarray(GRID),
        "scalar": np.array(3),
        "empty": np.zeros((0, 2)),
        "tokens": np.array([50256], "u2"),
        "é.npy": np.array(["ab", "c"]),
        "long header": np.ones(2, [(f"field{n}", "i2") for n in range(60)]),
    }
    data = saved(write, GRID[0], **arrays)
    assert_same(at.load(data).result(), arrays | {"arr_0": GRID[0]})
    assert_same(at.load(saved(write, w=GRID.astype(">f8"))).result(), {"w": GRID.astype("f8")})
    assert at.load(saved(write)).result() == {}
    with at.open(data) as file:
        assert_same(file.read("fortran", np.s_[3:9, ::-2]).result(), GRID[3:9, ::-2])


@writers
def test_listing_reads_only_headers(write):
    file = Bytes(saved(write, a=np.random.default_rng(0).random(100_000)))
    assert table_of(file).shapes == [(100_000,)]
    assert sum(file.reads) < 10_000


@writers
def test_objects_and_other_files_do_not_block_the_arrays(write):
    entries = unzipped(saved(write, w=GRID, config={"lr": 1})) | {"notes.txt": b"hello"}
    data = zipped(entries, zipfile.ZIP_DEFLATED if write is np.savez_compressed else zipfile.ZIP_STORED)
    assert table_of(data).unreadable.keys() == {"config", "notes.txt"}
    with pytest.raises(at.FormatError, match=r"'config', a NumPy array of Python objects.*keys='w'"):
        at.load(data).result()
    assert_same(at.load(data, keys="w").result(), {"w": GRID})


def test_an_entry_must_be_exactly_one_array():
    array = unzipped(saved(np.savez, w=GRID))["w.npy"]
    for entry, message in (array * 2, "several arrays"), (array[:-1], "truncated"), (b"x" * 99, r"not a \.npy"):
        with pytest.raises(at.FormatError, match=rf"entry 'w\.npy'.*{message}"):
            table_of(zipped({"w.npy": entry}))


def test_damage_is_found(tmp_path, capsys):
    path = tmp_path / "a.npz"
    path.write_bytes(saved(np.savez, good=GRID[:1], w=GRID).replace(GRID[10].tobytes(), GRID[11].tobytes()))
    with pytest.raises(at.ChecksumError, match="data of 'w'"):
        at.load(path).result()
    assert main(["verify", str(path)]) == 1
    assert capsys.readouterr().out.splitlines() == [f"damaged: w in {path}"]
