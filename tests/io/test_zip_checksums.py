"""A zip archive's CRC-32s are verified on every route by which its tensors are read."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import asynctensor as at
from asynctensor._cli import main

MIB = 1 << 20
MARK = np.float32(-123.456)


def arrays(size):
    """The last element of "w" is found by its bytes."""
    w = np.arange(size, dtype="f4").reshape(8, -1)
    w[-1, -1] = MARK
    return {"before": np.ones(3, "f4"), "w": w, "after": np.ones(3, "f4")}


def tensors(tree):
    return {name: torch.from_numpy(array) for name, array in tree.items()}


def dcp_save(tree, path):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors(tree), storage_writer=dcp.FileSystemWriter(path, per_thread_copy_ahead=0), no_dist=True)


WRITERS = {
    "ours.pt": lambda tree, path: at.save(tree, path).result(),
    "theirs.pt": lambda tree, path: torch.save(tensors(tree), path),
    "theirs.npz": lambda tree, path: np.savez(path, **tree),
    "dcp": dcp_save,
}


def damage(path):
    file = path / "__0_0.distcp" if path.is_dir() else path
    file.write_bytes(file.read_bytes().replace(MARK.tobytes(), (-MARK).tobytes()))


def read(path, index, **options):
    with at.open(path, **options) as file:
        return file.read("w", index, framework="numpy").result()


def stream(path, **options):
    with at.open(path, **options) as file:
        return dict(file.stream(framework="numpy"))["w"]


@pytest.mark.parametrize("size", [64, 3 * MIB])
@pytest.mark.parametrize("name", WRITERS)
def test_damage_is_found_on_every_route(name, size, place, tmp_path, capsys):
    tree, path = arrays(size), tmp_path / name
    WRITERS[name](tree, path)

    def load(*place, **options):
        return at.tensor_copy(at.load(path, *place, **options).result()["w"], "cpu", framework="numpy").result()

    routes = [
        (tree["w"], lambda **options: load(place, **options)),
        (tree["w"].astype("f8"), lambda **options: load(dtype="float64", **options)),
        (tree["w"][:, ::2], lambda **options: load(slices={"w": np.s_[:, ::2]}, **options)),
        (tree["w"][1], lambda **options: read(path, 1, **options)),
        (tree["w"][[2, 0]], lambda **options: read(path, [2, 0], **options)),
        (tree["w"], lambda **options: stream(path, **options)),
    ]
    if name != "dcp":
        routes.append((tree["w"], lambda **options: load(mmap=True, **options)))
    for expected, route in routes:
        assert np.array_equal(route(), expected)
    damage(path)
    for expected, route in routes:
        with pytest.raises(at.ChecksumError, match="data of 'w', do"):
            route()
        assert route(verify=False).shape == expected.shape
    assert at.load(path, keys=["before", "after"]).result().keys() == {"before", "after"}
    assert main(["convert", str(path), str(tmp_path / "new.safetensors")]) == main(["verify", str(path)]) == 1
    assert "damaged: w in" in capsys.readouterr().out
    assert not (tmp_path / "new.safetensors").exists()


def test_an_open_file_fetches_a_whole_tensor_only_for_the_first_of_its_parts():
    class Counted(io.BytesIO):
        nbytes = 0

        def readinto(self, view):
            self.nbytes += len(view)
            return super().readinto(view)

    tree = arrays(MIB)
    torch.save(tensors(tree), data := Counted())
    data.seek(0)
    with at.open(data) as file:
        for row in range(8):
            assert np.array_equal(file.read("w", row).result(), tree["w"][row])
    assert tree["w"].nbytes < data.nbytes < 2.1 * tree["w"].nbytes


def test_a_large_pickle_is_checked_too():
    torch.save({"note": "sound" + "." * 5 * MIB}, file := io.BytesIO())
    with pytest.raises(at.ChecksumError, match=r"data\.pkl"):
        at.load(file.getvalue().replace(b"sound", b"wrong")).result()
