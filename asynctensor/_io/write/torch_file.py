"""The contents of a `torch.save` file: a pickle of the tree, and a zip entry for each tensor's storage."""

from collections.abc import Sequence

from asynctensor._engine.plans.write import Fetch, header_region
from asynctensor._engine.region import permuted
from asynctensor._engine.regions import Regions, pick
from asynctensor._engine.write_file import FileContents, Trailer
from asynctensor._errors import FormatError
from asynctensor._formats.advice import advice_for
from asynctensor._formats.torch.pickler import encode_tensor, encode_tree, has_dtype
from asynctensor._formats.zip_writer import CRC_OFFSET, ZipLayout
from asynctensor._interop.capture import label
from asynctensor._io.write.payload import Payload
from asynctensor.layout._layout import row_major_strides, strides_for


def check_fits(payload: Payload) -> None:
    entries = payload.entries
    if any(entries.packed) or any(entries.lods) or not all(map(has_dtype, set(entries.dtypes))):
        entry = next(each for each in entries if each.packed or each.lod or not has_dtype(each.dtype))
        lacks = "LoD" if entry.lod else f"dtype {entry.packed[0] if entry.packed else entry.dtype.name}"
        advice = "use safetensors" if entry.lod else advice_for(entry.dtype)
        raise FormatError(f"the torch format cannot hold the {lacks} of {label(entry.name)}; {advice}")
    encode_tree(payload.skeleton, lambda _: b"")


def contents(payload: Payload, *, checksum: bool) -> FileContents:
    """As with `torch.save`, tied tensors share a storage, and one in another dim order keeps its strides."""
    entries = payload.entries
    regions = payload.regions.take(range(len(entries)))
    ties = entries.ties()
    rows = [row for row in range(len(entries)) if row not in ties]
    tensors = {}
    for key, row in enumerate(rows):
        shape = entries.shapes[row]
        dim_order = entries.dim_orders[row]
        if dim_order is None:
            strides = row_major_strides(shape)
        else:
            strides = strides_for(shape, dim_order)
            regions[row] = permuted(regions[row], dim_order)
        tensors[row] = encode_tensor(key, entries.dtypes[row], shape, strides)
    pickled = encode_tree(payload.skeleton, lambda slot: tensors[ties.get(slot, slot)])
    return archive(pickled, payload.with_regions(regions), rows, checksum=checksum, fetch=payload.fetch)


def archive(
    pickled: bytes, payload: Payload, rows: Sequence[int], *, checksum: bool, fetch: Fetch | None = None
) -> FileContents:
    """Lay out a file around its pickle, whose storages "0", "1" and so on are these `rows` of the payload."""
    entries = payload.entries
    # Without a ".format_version", PyTorch reads the storages' offsets rather than assume its own writer's.
    records = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    names = [f"archive/{name}" for name in (*records, *(f"data/{key}" for key in range(len(rows))))]
    sizes = [*map(len, records.values()), *pick(entries.sizes, rows)]
    layout = ZipLayout(names, sizes)

    headers: list[bytes | bytearray] = [*layout.frames, *records.values()]
    table = Regions.of(map(header_region, headers))
    dtypes = [*table.dtypes, *pick(entries.dtypes, rows)]
    table += payload.regions.take(rows)
    frames = len(layout.frames)
    order = [0, *(row for entry in range(len(names)) for row in (frames + entry, entry + 1))]
    trailer = Trailer(layout.starts, sizes, CRC_OFFSET, layout.directory, len(layout.directory([0] * len(names))))
    tied_bytes = payload.nbytes - sum(sizes[len(records) :])
    return FileContents(
        table.take(order), pick(dtypes, order), None, checksum, fetch, trailer=trailer, tied_bytes=tied_bytes
    )
