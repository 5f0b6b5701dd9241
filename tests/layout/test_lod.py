"""Validation of nested sequence offsets."""

import re

import numpy as np
import pytest

from asynctensor.layout._lod import checked_lod


@pytest.mark.parametrize("lod", [None, [], ()])
def test_no_levels_is_no_lod(lod):
    assert checked_lod(lod, ()) is None


def test_levels_become_tuples_of_plain_ints():
    lod = checked_lod([[0, 1, 3], np.array([0, 2, 3, 6], np.uint64)], (6, 2))
    assert repr(lod) == "((0, 1, 3), (0, 2, 3, 6))"


def test_sequences_and_batches_may_be_empty():
    assert checked_lod([[0, 0, 2, 2]], (2,)) == ((0, 0, 2, 2),)
    assert checked_lod([[0]], (0, 4)) == ((0,),)


@pytest.mark.parametrize(
    ("lod", "shape", "message"),
    [
        ([0, 2, 6], (6,), "list of levels"),
        ([[0, 6.0]], (6,), "integer offsets"),
        ([[]], (6,), "level 0 is empty"),
        ([[2, 4]], (6,), "starts at 2"),
        ([[0, 4, 3, 6]], (6,), "falls from 4 to 3 at position 2"),
        ([[0, 2, 5]], (6, 2), "ends at 5, but shape (6, 2) has 6 rows"),
        ([[0, 3], [0, 2, 6]], (6,), "level 0 ends at 3, but level 1 has 2 sequences"),
        ([[0, 1]], (), "no rows"),
    ],
)
def test_an_invalid_lod(lod, shape, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        checked_lod(lod, shape)
