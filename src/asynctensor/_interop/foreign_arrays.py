"""Arrays of any other library, through DLPack or an array interface. They are sources and `out`, never results."""

from typing import Any

import numpy as np

from asynctensor._engine.region import Region, region_of_array
from asynctensor._interop.framework import Framework
from asynctensor._tensor.dlpack_import import region_of_producer


class ForeignArrays(Framework):
    name = "foreign"

    def describe(self, array: Any) -> Region:
        if hasattr(array, "__dlpack__"):
            return region_of_producer(array)
        return region_of_array(np.asarray(array))
