import pytest

from asynctensor._errors import FormatError
from asynctensor._trees.describe import skeleton_of


@pytest.mark.parametrize("rest", [[], [None], [{"int": "0x" + "f" * 5000}], [["MapTensor"]]], ids=range(4))
def test_the_type_of_a_stored_object_is_a_string(rest):
    assert skeleton_of({"object": [[], [], "MapTensor"]}, {}, "x").metadata == "MapTensor"
    with pytest.raises(FormatError, match="x has a malformed description"):
        skeleton_of({"object": [[], [], *rest]}, {}, "x")
