import hashlib
import json

import pytest

from asynctensor._errors import FormatError
from tests.formats.reading import GOLDEN, Bytes, array_of, load, siblings_of, table_of

EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
FILES = [name for name in EXPECTED if not name.startswith("safetensors/")]


def describe(path):
    file = Bytes(path.read_bytes())
    table = table_of(file, siblings_of(path))
    return [
        {
            "name": name,
            "dtype": table.dtypes[row].name,
            "shape": list(table.shapes[row]),
            "lod": json.loads(json.dumps(table.details[row].lod)) if row in table.details else None,
            "sha256": hashlib.sha256(array_of(table, row, file).tobytes()).hexdigest(),
        }
        for row, name in enumerate(table.names)
    ]


@pytest.mark.parametrize("name", FILES)
def test_golden_file_gives_its_values(name):
    expected = EXPECTED[name]
    if name == "paddle/nameless.pdiparams":
        expected = [{**each, "name": str(row)} for row, each in enumerate(expected)]
    assert describe(GOLDEN / name) == expected


@pytest.mark.parametrize("name", [name for name in FILES if name != "paddle/nameless.pdiparams"])
def test_a_cut_file_is_refused_by_name(name):
    data, siblings = (GOLDEN / name).read_bytes(), siblings_of(GOLDEN / name)
    for length in range(0, len(data), 1 + len(data) // 300):
        with pytest.raises(FormatError, match=r"given\.bin"):
            table_of(data[:length], siblings)


def test_plain_values_come_with_the_tensors():
    saved = load((GOLDEN / "torch/nested.pt").read_bytes())
    assert [saved[key] for key in ("epoch", "lr", "tag", "done", "best")] == [7, 0.001, "run", False, None]
    saved = load((GOLDEN / "paddle/nested.pdparams").read_bytes())
    assert (saved["epoch"], saved["lr"]) == (3, 0.5)
