"""A header's `F4` tensors are uint8 in its table, since only PyTorch has a type for pairs of such values."""

from collections.abc import Iterable
from dataclasses import replace

from asynctensor._engine.region import Region
from asynctensor._formats.table import Table
from asynctensor._io.sources.catalog import Catalog
from asynctensor.layout._dtypes import FLOAT4_X2


def float4_rows(table: Table) -> set[int]:
    """The `F4` rows whose last dim holds whole pairs, as PyTorch needs."""
    packed = {row: detail.packed for row, detail in table.details.items() if detail.packed}
    return {row for row, (code, shape) in packed.items() if code == "F4" and shape[-1] % 2 == 0}


def as_float4(catalog: Catalog, rows: Iterable[int]) -> Catalog:
    """A catalog in which these rows have PyTorch's packed type. It shares the open files."""
    table = replace(catalog.table, dtypes=catalog.table.dtypes.copy(), details=catalog.table.details.copy())
    for row in rows:
        table.dtypes[row] = FLOAT4_X2
        table.details[row] = replace(table.details[row], packed=None)
    picked = catalog.picked
    if picked is not None and table.dtypes[0] is FLOAT4_X2:
        first = picked.first
        picked = picked._replace(first=Region(first.place, first.address, first.shape, first.strides, FLOAT4_X2))
    return replace(catalog, table=table, picked=picked)
