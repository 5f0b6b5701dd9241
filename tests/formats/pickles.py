"""Pickles and archives that the real programs would not write."""

import io
import pickle
import zipfile


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *args):
        self.function, self.args = function, args

    def __reduce__(self):
        return self.function, self.args


def named(path):
    module, name = path.rsplit(".", 1)
    return f"c{module}\n{name}\n".encode()


def fragment(value):
    """The opcodes that push `value`."""
    return pickle.dumps(value, 2)[2:-1]


def whole(*fragments):
    return b"\x80\x02" + b"".join(fragments) + b"."


def torch_tensor(shape, strides, *, offset=0, count=6, kind="Float", key="0", view=()):
    identity = fragment("storage") + named(f"torch.{kind}Storage") + b"".join(map(fragment, (key, "cpu", count, *view)))
    rest = b"".join(map(fragment, (offset, shape, strides, False, None)))
    return named("torch._utils._rebuild_tensor_v2") + b"((" + identity + b"tQ" + rest + b"tR"


def zipped(entries, compression=zipfile.ZIP_STORED, *, zip64=False, output=None):
    output = output or io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in entries.items():
            info = zipfile.ZipInfo(name)
            info.compress_type = compression
            with archive.open(info, "w", force_zip64=zip64) as entry:
                entry.write(data)
    return output.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def legacy_torch(root, storages):
    """The pre-zip format around a pickle. `storages` maps keys to (count, bytes)."""
    before = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    after = b"".join(count.to_bytes(8, "little") + data for count, data in storages.values())
    return before + root + pickle.dumps(list(storages), 2) + after
