"""Cut the tensors that go into DTensors down to this rank's shards, so that nothing else is read."""

from collections.abc import Mapping
from functools import partial

from asynctensor._engine.region import Shape
from asynctensor._interop.destinations import Destinations
from asynctensor._interop.dtensors import Sharding, Window
from asynctensor._interop.matching import Match
from asynctensor._io.read.delivery import Delivery
from asynctensor._io.read.patterns import Pattern
from asynctensor.layout import _indexing
from asynctensor.layout._layout import Layout, default_strides


def cut_to_shards(delivery: Delivery, out: Destinations, match: Match, patterns: Mapping[int, Pattern]) -> None:
    """`match` has compared the whole shapes. `patterns` are by row, for the tensors that get new arrays."""
    chosen = delivery.chosen
    catalog = chosen.catalog
    views = {}
    if out.dtensors:
        for position, target in match.pairs():
            if target in out.dtensors:
                row = chosen.rows[position]
                window = Sharding.of(out.dtensors[target]).window(catalog.table.shapes[row])
                views[row] = _view(catalog.layout(row), window, out.regions.shapes[target])
    for row, (_, _, sharding) in patterns.items():
        if sharding is not None:
            shape = catalog.table.shapes[row]
            window = sharding.window(shape)
            views[row] = _view(catalog.layout(row), window, window.sizes)
            delivery.wrappers[row] = partial(sharding.around, shape=shape)
            delivery.dim_orders.pop(row, None)
    chosen.catalog = catalog.with_views(views)


def _view(whole: Layout, window: Window, local_shape: Shape) -> Layout:
    if 0 in local_shape:  # an empty shard need not have the tensor's dims
        return Layout(local_shape, default_strides(local_shape))
    return _indexing.index(whole, tuple(slice(start, start + size) for start, size in zip(*window, strict=True)))
