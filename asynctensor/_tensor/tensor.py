"""`Tensor`: a typed, strided view of a storage on any place.

A tensor binds three things: a `Storage` (the bytes), a `Layout` (where each element lies in them) and a dtype. A view
shares the storage and has another layout, which a pure function in `layout/` calculates. `share_data`, `set_data`,
`reset_data` and `resize` bind the tensor anew, and leave its earlier views as they were. A transfer never holds a
tensor: it takes a `Region`, which keeps the memory alive.
"""

import os
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, final, get_args

import numpy as np
import numpy.typing as npt

from asynctensor._devices.place import Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.region import Region, Shape, region_of_array
from asynctensor._errors import PlaceError
from asynctensor._runtime.transfer import Transfer
from asynctensor._tensor import array_interfaces, dlpack_export, printing
from asynctensor._tensor.copying import fetch, same_bits, settled, start_copy
from asynctensor._tensor.foreign import describe_foreign
from asynctensor._tensor.storage import Storage, derived, storage_and_layout
from asynctensor._types import Array, DTypeLike, PlaceLike
from asynctensor.layout import _indexing, _registry, _reshaping, _restriding, _retyping, _splitting
from asynctensor.layout._dim_order import dim_order as order_of_strides
from asynctensor.layout._dims import INT64_MAX, as_ints, check_within, checked_shape
from asynctensor.layout._dtypes import DTYPES, UINT8, DType, as_dtype
from asynctensor.layout._layout import Layout, is_contiguous, is_dense, row_major_strides, strides_for
from asynctensor.layout._lod import Lod

_HALVES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_new = object.__new__

Dynamism: TypeAlias = Literal["static", "bounded", "unbounded"]  # after ExecuTorch's shape dynamism


class Sizing(NamedTuple):
    """What a tensor that is not a view remembers for `resize`."""

    room: int  # the elements from its first that are its own to grow into
    dynamism: Dynamism = "unbounded"
    bound: int = 0  # the elements that it was made with
    dim_order: Shape | None = None  # where strides alone may not tell it


@final
class Tensor:
    """A typed, strided view of memory on any place, for transfers to read and write.

    A tensor does no arithmetic. It is made by ``as_tensor``, ``from_dlpack`` or ``empty``, and calling the class raises
    ``TypeError``. Strides and offsets count elements, not bytes.

    Views share the memory and never copy it. The arguments ``d``, ``a`` and ``b`` are dims. A negative dim or position
    counts from the end, and a dim that is out of range raises ``ValueError``.

    ``share_data``, ``copy_data`` and ``set_data`` take a tensor, an array on any place or a Python buffer, and raise
    ``TypeError`` for anything else. They raise ``ValueError`` if that is offloaded or reset, or if either side is not
    dense, which is to fill one block of memory. When a tensor takes other memory, views that were taken before and
    transfers that were started before keep the memory that they had.

    Example:
        >>> t = at.as_tensor(np.arange(6).reshape(2, 3))
        >>> t[:, 1].numpy()
        array([1, 4])
    """

    __slots__ = ("__weakref__", "_base", "_dtype", "_layout", "_lent", "_lod", "_sizing", "_storage")

    _storage: Storage
    _layout: Layout
    _dtype: DType
    _lod: Lod | None
    _sizing: Sizing | None  # None for a view
    _base: "tuple[Tensor, Storage, Layout] | None"  # with its binding when this view was taken
    _lent: dict[int, object]  # unset until an array interface is read

    def __init__(self) -> None:
        raise TypeError("a Tensor comes from as_tensor, from_dlpack or empty")

    @property
    def shape(self) -> Shape:
        """The size of each dim."""
        return self._layout.shape

    @property
    def strides(self) -> Shape:
        """How many elements lie between neighbours along each dim."""
        return self._layout.strides

    @property
    def offset(self) -> int:
        """How many elements lie between the start of the storage and the first element."""
        return self._layout.offset

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements, as a NumPy dtype."""
        return self._dtype.numpy

    @property
    def place(self) -> Place:
        """Where the memory lives."""
        return self._storage._place

    @property
    def lod(self) -> Lod | None:
        """The offsets that divide the rows into nested sequences (Paddle's LoD), outermost level first, or None."""
        return self._lod

    @property
    def dim_order(self) -> Shape:
        """The dims as they nest in memory, outermost first."""
        stored = None if self._sizing is None else self._sizing.dim_order
        return order_of_strides(self.strides) if stored is None else stored

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self._layout.shape)

    @property
    def itemsize(self) -> int:
        """The number of bytes in one element."""
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The number of bytes in all the elements, which is ``size * itemsize``."""
        return prod(self._layout.shape) * self._dtype.itemsize

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self._layout.shape)

    @property
    def storage(self) -> Storage:
        """The bytes that this tensor shares with its views."""
        return self._storage

    @property
    def base(self) -> "Tensor | None":
        """The tensor that a chain of views began at, as it was then; None for one that is not a view."""
        if self._base is None:
            return None
        base, storage, layout = self._base
        unchanged = base._storage is storage and base._layout is layout
        return base if unchanged else _bound(storage, layout, base._dtype, None, None)

    def is_contiguous(self) -> bool:
        """Return whether the elements lie in row-major order without gaps."""
        return is_contiguous(self._layout.shape, self._layout.strides)

    # Views

    def _view(self, layout: Layout) -> "Tensor":
        view = _new(Tensor)
        view._storage = self._storage
        view._layout = layout
        view._dtype = self._dtype
        view._lod = view._sizing = None
        view._base = self._base or (self, self._storage, self._layout)
        return view

    def _checked_view(self, layout: Layout) -> "Tensor":
        check_within(layout, self._storage._nbytes // self._dtype.itemsize)
        return self._view(layout)

    def _retyped_view(self, layout: Layout, dtype: DType) -> "Tensor":
        view = self._view(layout)
        view._dtype = dtype
        return view

    def __getitem__(self, key: object) -> "Tensor":
        """Return the view that NumPy's basic indexing would. A single element is a view of rank 0.

        The key is an integer, a slice, ``None``, ``...``, or a tuple of those.

        Raises:
            IndexError: A position is out of range, there are too many indices, or the key is a mask or a list.

        Example:
            >>> at.empty((4, 6), "int8")[1:, ::2].shape
            (3, 3)
        """
        return self._view(_indexing.index(self._layout, key))

    def __iter__(self) -> Iterator["Tensor"]:
        """Iterate over views of the rows. A tensor of rank 0 raises ``TypeError``."""
        if not self.ndim:
            raise TypeError("a tensor of rank 0 has no rows to iterate over")
        return (self[row] for row in range(self.shape[0]))

    def __contains__(self, value: object) -> NoReturn:
        """Raise ``TypeError``, since Python would compare ``value`` with each row's view and never find it."""
        raise TypeError("a Tensor cannot be searched with `in`; search its numpy() or a copy")

    def view(self, shape: int | Iterable[int]) -> "Tensor":
        """Return a view of the same elements, in the same row-major order, under another shape.

        One size may be -1, and is then inferred.

        Raises:
            ValueError: The shape holds another number of elements, or only a copy could have it.

        Example:
            >>> at.empty((4, 6), "int8").view((-1, 8)).shape
            (3, 8)
        """
        return self._view(_reshaping.view(self._layout, shape))

    def reshape(self, shape: int | Iterable[int]) -> "Tensor":
        """Do the same as ``view``. Unlike NumPy's ``reshape`` it never copies, since a copy is a transfer.

        Example:
            >>> at.empty((4, 6), "int8").reshape(-1).shape
            (24,)
        """
        return self._view(_reshaping.view(self._layout, shape))

    def permute(self, dims: Iterable[int]) -> "Tensor":
        """Return a view whose dim ``i`` is this tensor's ``dims[i]``.

        Raises:
            ValueError: ``dims`` does not name each dim once.

        Example:
            >>> at.empty((2, 3, 4), "int8").permute((2, 0, 1)).shape
            (4, 2, 3)
        """
        return self._view(_restriding.permute(self._layout, dims))

    def transpose(self, a: int, b: int) -> "Tensor":
        """Return a view with two dims swapped.

        Example:
            >>> at.empty((4, 6), "int8").transpose(0, 1).shape
            (6, 4)
        """
        return self._view(_restriding.transpose(self._layout, a, b))

    def broadcast_to(self, shape: int | Iterable[int]) -> "Tensor":
        """Return a view that repeats dims of size 1, and adds leading dims, to fill a shape.

        A size of -1 keeps that of an existing dim. A shape that cannot be filled so raises ``ValueError``.

        Example:
            >>> at.empty(3, "int8").broadcast_to((2, 3)).strides
            (0, 1)
        """
        return self._view(_restriding.broadcast_to(self._layout, shape))

    def expand_dims(self, d: int) -> "Tensor":
        """Return a view with a new dim of size 1, which is dim ``d`` of the result.

        Example:
            >>> at.empty(3, "int8").expand_dims(0).shape
            (1, 3)
        """
        return self._view(_reshaping.expand_dims(self._layout, d))

    def squeeze(self, d: int | Iterable[int] | None = None) -> "Tensor":
        """Return a view without the dims ``d``, by default all of size 1. A named dim of another size stays.

        Example:
            >>> at.empty((1, 3, 1), "int8").squeeze().shape
            (3,)
        """
        return self._view(_reshaping.squeeze(self._layout, d))

    def narrow(self, d: int, start: int, n: int) -> "Tensor":
        """Return a view of ``n`` consecutive positions of one dim, from ``start`` on.

        Unlike a slice, a range that does not fit is never clamped, and raises ``ValueError``.

        Example:
            >>> at.empty((4, 6), "int8").narrow(1, 2, 3).shape
            (4, 3)
        """
        return self._view(_indexing.narrow(self._layout, d, start, n))

    def select(self, d: int, i: int) -> "Tensor":
        """Return a view of position ``i`` of a dim, without that dim. One out of range raises ``IndexError``.

        Example:
            >>> at.empty((4, 6), "int8").select(1, 0).shape
            (4,)
        """
        return self._view(_indexing.select(self._layout, d, i))

    def diagonal(self, offset: int = 0, a: int = 0, b: int = 1) -> "Tensor":
        """Return a view in which two dims are replaced by their diagonal, as the last dim.

        ``a`` is the dim of the rows and ``b`` that of the columns, and ``ValueError`` is raised if they are the same.
        The diagonal lies ``offset`` above the main one, or below it if that is negative.

        Example:
            >>> at.as_tensor(np.arange(4).reshape(2, 2)).diagonal().numpy()
            array([0, 3])
        """
        return self._view(_restriding.diagonal(self._layout, offset, a, b))

    def as_strided(
        self, shape: int | Iterable[int], strides: int | Iterable[int], offset: int | None = None
    ) -> "Tensor":
        """Return any view that lies within the storage.

        ``offset`` counts from the start of the storage, and is this tensor's by default.

        Raises:
            ValueError: The shape and strides are malformed, or the view reaches outside the storage.

        Example:
            >>> at.as_tensor(np.arange(3)).as_strided((2, 2), (1, 1)).numpy().tolist()
            [[0, 1], [1, 2]]
        """
        return self._checked_view(_restriding.as_strided(self._layout, shape, strides, offset))

    def view_dtype(self, dtype: DTypeLike) -> "Tensor":
        """Return a view of the same bytes as another dtype.

        If its elements have another size, the last dim grows or shrinks to match.

        Raises:
            TypeError: ``dtype`` is not a dtype.
            ValueError: The shape, strides or offset do not divide into the new elements.

        Example:
            >>> at.empty(3, "float32").view_dtype("uint8").shape
            (12,)
        """
        new = as_dtype(dtype)
        layout = _retyping.view_dtype(self._layout, self._dtype.itemsize, new.itemsize)
        return self._retyped_view(layout, new)

    @property
    def real(self) -> "Tensor":
        """A view of the real parts, or of the whole tensor if it is not complex."""
        if self._dtype.name not in _HALVES:
            return self._view(self._layout)
        return self._retyped_view(_retyping.real(self._layout), DTYPES[_HALVES[self._dtype.name]])

    @property
    def imag(self) -> "Tensor":
        """A view of the imaginary parts. A tensor that is not complex raises ``ValueError``."""
        if self._dtype.name not in _HALVES:
            raise ValueError(f"a {self._dtype.name} tensor has no imaginary parts to view")
        return self._retyped_view(_retyping.imag(self._layout), DTYPES[_HALVES[self._dtype.name]])

    def split(self, size_or_sizes: int | Iterable[int], d: int = 0) -> list["Tensor"]:
        """Cut the tensor into views along one dim.

        Give the size of every piece, of which the last may be short, or a list with the size of each. Sizes that cannot
        cover the dim exactly raise ``ValueError``.

        Example:
            >>> [piece.shape for piece in at.empty(5, "int8").split(2)]
            [(2,), (2,), (1,)]
        """
        return list(map(self._view, _splitting.split(self._layout, size_or_sizes, d)))

    def chunk(self, n: int, d: int = 0) -> list["Tensor"]:
        """Cut the tensor along one dim into at most ``n`` views of equal size, of which the last may be short.

        Each has ``ceil(size / n)`` positions, so there may be fewer. An ``n`` below 1 raises ``ValueError``.

        Example:
            >>> [piece.shape for piece in at.empty(5, "int8").chunk(2)]
            [(3,), (2,)]
        """
        return list(map(self._view, _splitting.chunk(self._layout, n, d)))

    def unstack(self, d: int = 0) -> list["Tensor"]:
        """Return a view for each position of a dim, without that dim.

        Example:
            >>> [row.shape for row in at.empty((2, 3), "int8").unstack()]
            [(3,), (3,)]
        """
        return list(map(self._view, _splitting.unstack(self._layout, d)))

    def apply_view(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Take a view by the name given to ``register_view``, or by that of a built-in one such as ``"transpose"``.

        Returns:
            A tensor, a list of tensors, or None if the result cannot be a view.

        Raises:
            ValueError: No view has this name, or its result is malformed or reaches outside the storage.
            TypeError: A registered function returned something other than it promised.

        Example:
            >>> at.empty((4, 6), "int8").apply_view("transpose", 0, 1).shape
            (6, 4)
        """
        if _registry.find_view(name).retypes:
            member = getattr(Tensor, name)
            return getattr(member, "fget", member)(self, *args, **kwargs)  # `real` and `imag` are properties
        result = _registry.apply_view(name, self._layout, *args, **kwargs)
        if result is None:
            return None
        return self._checked_view(result) if isinstance(result, Layout) else list(map(self._checked_view, result))

    # Rebinding

    def share_data(self, src: Array) -> None:
        """Use the memory of ``src``, on its place, and keep this tensor's shape and dtype.

        Raises:
            ValueError: The two differ in ``nbytes``.

        Example:
            >>> t = at.empty(2, "int64")
            >>> t.share_data(np.array([1, 2]))
        """
        source = self._equal_block(src, "share_data")
        if source.nbytes:
            source._storage._check_usable()
        self._rebind(source._storage, source.offset * source.itemsize, source.nbytes)

    def copy_data(self, src: Array) -> Transfer[None]:
        """Start to copy the bytes of ``src`` into this tensor, in the order in which they lie in memory.

        Raises:
            ValueError: The two differ in ``nbytes``, or this tensor is read-only, offloaded or reset.

        Example:
            >>> t = at.empty(2, "uint8")
            >>> t.copy_data(b"ab").result()
        """
        source = self._equal_block(src, "copy_data")
        theirs, ours = source._block(), self._block()
        if ours.readonly:
            raise ValueError("copy_data cannot write a read-only tensor")
        return start_copy("copy_data", ours, theirs, kind="copy_data")

    def set_data(self, buffer: Array) -> None:
        """Use the start of ``buffer`` as this tensor's memory, without a copy.

        Raises:
            ValueError: The buffer has fewer than ``nbytes``.

        Example:
            >>> t = at.empty(2, "uint8")
            >>> t.set_data(bytearray(16))
        """
        source = _source_tensor(buffer, "set_data")
        _check_dense("set_data", "the tensor", self._layout)
        _check_dense("set_data", "the buffer", source._layout)
        if source.nbytes < self.nbytes:
            raise ValueError(f"set_data needs a buffer of at least {self.nbytes} bytes, not {source.nbytes}")
        source._storage._check_usable()
        self._rebind(source._storage, source.offset * source.itemsize, source.nbytes)

    def reset_data(self) -> None:
        """Let go of the memory and keep the shape.

        Using the data then raises ``ValueError``, until ``set_data`` or ``share_data`` gives the tensor some.

        Example:
            >>> t = at.empty(2, "uint8")
            >>> t.reset_data()
        """
        storage = Storage(self.place, self.nbytes)
        if self.nbytes:
            storage._absence = "reset_data() dropped it"
        self._layout = Layout(self.shape, strides_for(self.shape, self.dim_order))
        self._rebind(storage, 0, self.nbytes)

    def resize(self, shape: int | Iterable[int]) -> None:
        """Take another shape of the same rank, in the same dim order.

        The bytes keep their order in memory. A tensor that outgrows its memory moves to new memory, which its earlier
        views do not share.

        Raises:
            ValueError: The rank differs, the tensor is a view or is not dense, or its ``dynamism`` forbids the shape.

        Example:
            >>> t = at.empty((2, 3), "int8")
            >>> t.resize((4, 3))
        """
        shape = _shape_for(shape, self._dtype)
        problem = self._resize_problem(shape, any_rank=False)
        if problem is not None:
            raise ValueError(f"cannot resize a tensor of shape {self.shape} to {shape}: {problem}")
        if shape != self.shape:
            self._take_shape(shape, self.dim_order, kept_bytes=self.nbytes)

    def _take_shape(self, shape: Shape, order: Shape, *, kept_bytes: int) -> None:
        sizing, offset = self._sizing, self.offset
        assert sizing is not None, "a view was resized"
        if prod(shape) > sizing.room:
            room = max(prod(shape), sizing.bound if sizing.dynamism == "bounded" else 0)
            self._storage = self._storage._grown(room * self.itemsize, offset * self.itemsize, kept_bytes)
            sizing, offset = sizing._replace(room=room), 0
        if shape[:1] != self.shape[:1]:
            self._lod = None
        self._layout = Layout(shape, strides_for(shape, order), offset)
        self._sizing = sizing._replace(dim_order=order)

    def _equal_block(self, src: Array, action: str) -> "Tensor":
        """`src` as a tensor, if both it and this one are dense and have the same number of bytes."""
        source = _source_tensor(src, action)
        _check_dense(action, "the tensor", self._layout)
        _check_dense(action, "the source", source._layout)
        if (nbytes := source.nbytes) != self.nbytes:
            raise ValueError(f"{action} needs equal sizes, but the tensor has {self.nbytes} bytes, the source {nbytes}")
        return source

    def _rebind(self, storage: Storage, start: int, nbytes: int) -> None:
        if start % self.itemsize:  # no offset in our elements can point there
            storage, start = storage._window(start, nbytes), 0
        sizing = (self._sizing or Sizing(0))._replace(room=nbytes // self.itemsize)
        self._storage = storage
        self._layout = self._layout._replace(offset=start // self.itemsize)
        self._sizing = sizing
        self._base = None

    def _block(self) -> Region:
        """The bytes of a dense tensor."""
        if not self.nbytes:
            return Region(self.place, 0, (0,), None, UINT8)
        memory = self._storage._bytes()
        return derived(memory, memory.viewed(memory.address + self.offset * self.itemsize, (self.nbytes,), None))

    # Offloading

    def offload(self, path: str | os.PathLike[str] | None = None) -> Transfer[None]:
        """Start to write the whole storage to a file, and then let go of its memory.

        From this call on, using the data of any tensor on the storage is an error until ``reload``. If the transfer
        fails or is cancelled, the data stays where it was.

        Args:
            path: A file on local disk. The default is a temporary file, which is removed when it is no longer needed.

        Returns:
            A transfer that is done when the file holds the data.

        Raises:
            ValueError: The path is a URL or holds the only copy of another tensor, or this tensor is reset, is
                offloaded to another path, or is a window onto a shared buffer.

        Example:
            >>> t = at.empty(1024, "float32")
            >>> t.offload().result()
        """
        from asynctensor._tensor.offload_file import OffloadFile  # it brings in files, which copies do not need

        storage = self._storage
        if storage.is_sub_data:
            raise ValueError("the tensor is a window onto a buffer that others share; offload its base, that buffer")
        if self.nbytes == storage.nbytes and self.is_contiguous():
            return storage._offload(OffloadFile(path, storage.nbytes, self.shape, self._dtype, self._lod))
        return storage._offload(OffloadFile(path, storage.nbytes, (storage.nbytes,), UINT8, None))

    def reload(self) -> Transfer[None]:
        """Start to bring offloaded data back to its place, and verify its checksums.

        If the transfer fails or is cancelled, the data stays offloaded. Reloading a tensor that is not offloaded does
        nothing.

        Returns:
            A transfer that is done when the data is back. It fails with ``FormatError`` or ``ChecksumError`` if the
            file was damaged or replaced.

        Raises:
            ValueError: The tensor was reset, and has no data.

        Example:
            >>> t = at.empty(1024, "float32")
            >>> t.offload().result()
            >>> t.reload().result()
        """
        return self._storage._root._reload()

    # Values

    def numpy(self) -> npt.NDArray[Any]:
        """Return a NumPy array that shares the tensor's memory and keeps it alive.

        Raises:
            PlaceError: The tensor is not on the host.
            ValueError: The tensor is offloaded or reset.

        Example:
            >>> at.empty(2, "int64").numpy()
            array([0, 0])
        """
        if not self.place.is_host:
            raise PlaceError(f"this tensor is on {self.place}; await tensor_copy(t, 'cpu') to bring it to the host")
        region = settled(self._region())
        array = region.array()
        array.flags.writeable = not region.readonly
        return array

    def equals(self, other: Array) -> bool:
        """Return whether the shape, the dtype and the bits of every element are equal.

        ``other`` is a tensor or an array on any place, and anything else raises ``TypeError``. This blocks: it waits
        for devices, and reads offloaded data from its file.

        Example:
            >>> at.empty(2, "int8", "sim:0").equals(np.zeros(2, "int8"))
            True
        """
        if other is self:
            return True
        if isinstance(other, Tensor):
            alike = (self.shape, self._dtype) == (other.shape, other._dtype)
            return alike and (not self.size or same_bits(self._region_to_read(), other._region_to_read()))
        found = describe_foreign(other)
        if found is None:
            raise TypeError(f"equals takes a tensor or an array, not a {type(other).__name__}")
        theirs = found[0]
        return (self.shape, self._dtype) == (theirs.shape, theirs.dtype) and same_bits(self._region_to_read(), theirs)

    def to_string(self, commas: bool = False) -> str:
        """Describe the LoD, place, shape, layout, dtype and data, with ``commas`` between the elements or without.

        This blocks until the elements shown are there.

        Example:
            >>> text = at.empty(2, "int8").to_string(commas=True)
        """
        state = self._storage._state
        if not self.size:
            data = "[]"
        elif state == "present":
            data = printing.values_text(self._region(), commas=commas)
        else:
            data = "<offloaded>" if state == "offloaded" else "<uninitialized>"
        return printing.fields_text(
            {
                "lod": printing.lod_text(self._lod),
                "place": self.place,
                "shape": list(self.shape),
                "layout": printing.layout_text(self._layout, self.dim_order),
                "dtype": self._dtype.name,
                "data": data,
            }
        )

    def __str__(self) -> str:
        return self.to_string()

    def __repr__(self) -> str:
        state = self._storage._state
        note = {"present": "", "offloaded": ", offloaded"}.get(state, ", uninitialized")
        return f"<Tensor {self._dtype.name}{list(self.shape)} on {self.place}{note}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies hold the values alone, in memory of their own on the same place."""
        order, state = self.dim_order, self._storage._state
        values = None
        if state != "uninitialized" and self.size:
            values = fetch(self.permute(order)._region_to_read()).array(self._dtype.bits)
        dtype = self._dtype.name if self._dtype.name in DTYPES else self.dtype
        sizing = self._sizing or Sizing(0)
        return _restored, (self.shape, dtype, self.place, order, sizing.dynamism, sizing.bound, self._lod, values)

    # Other libraries' protocols

    def __dlpack_device__(self) -> tuple[int, int]:
        """Return DLPack's device type and index for the tensor's place. Pinned memory counts as the CPU's."""
        return dlpack_export.dlpack_device(self.place)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Return a DLPack capsule. A library's ``from_dlpack`` calls this.

        Args:
            stream: The handle of the consumer's CUDA stream, which is made to wait for the caller's. -1 skips that.
            max_version: The newest DLPack version that the consumer knows.
            dl_device: The device that the consumer wants: the tensor's own, or the CPU.
            copy: True to copy always, False to copy never, and None to copy only to reach the CPU.

        Raises:
            BufferError: DLPack cannot describe the dtype, the place or the read-only memory as asked.
            ValueError: ``stream`` does not suit the device, or the tensor is offloaded or reset.
        """
        region = self._region()
        if self._storage._root._lender == "jax" and (max_version is None or max_version[0] < 1):
            region = settled(region)
            region.readonly = False  # JAX exports its memory this way too, and may ask for no other
        return dlpack_export.export(region, stream, max_version, dl_device, copy)

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> npt.NDArray[Any]:
        """Return ``np.array(self.numpy(), dtype, copy=copy)``, for NumPy's conversions."""
        return np.array(self.numpy(), dtype, copy=copy)

    @property
    def __array_struct__(self) -> Any:
        # NumPy prefers this to the interface below, and keeps the capsule, which keeps the memory.
        self._check_interface("NumPy's array interface", self.place.is_host and self._dtype.in_numpy)
        return self.numpy().__array_struct__

    @property
    def __array_interface__(self) -> dict[str, Any]:
        self._check_interface("NumPy's array interface", self.place.is_host and self._dtype.in_numpy)
        return self._lend()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        has_type = array_interfaces.type_string(self._dtype) is not None
        self._check_interface("the CUDA array interface", self.place.kind == "cuda" and has_type)
        return self._lend()

    def _check_interface(self, name: str, applies: bool) -> None:
        if not applies:
            raise AttributeError(f"{name} cannot describe a {self._dtype.name} tensor on {self.place}")

    def _lend(self) -> dict[str, Any]:
        """An interface's consumer holds only this tensor, which must then outlast any rebinding of the memory."""
        region = settled(self._region())
        self._lent = {**getattr(self, "_lent", {}), id(region.owner): region.owner}
        return array_interfaces.interface_of(region)

    # The members below are for the package's other layers, which turn tensors into regions and back.

    @staticmethod
    def _from_region(region: Region, lod: Lod | None = None) -> "Tensor":
        return Tensor._borrowing(region, None, lod)

    @staticmethod
    def _borrowing(region: Region, lender: str | None, lod: Lod | None = None) -> "Tensor":
        storage, layout = storage_and_layout(settled(region), lender)
        return _bound(storage, layout, region.dtype, lod, Sizing(region.size))

    def _window(self, start: int, shape: Shape, lod: Lod | None) -> "Tensor":
        """A contiguous view of this flat buffer from element `start`, which cannot reach its neighbours."""
        window = self._view(Layout(shape, row_major_strides(shape)))
        window._storage, window._lod = self._storage._window(start * self.itemsize, window.nbytes), lod
        return window

    def _region(self) -> Region:
        """Its memory as it is bound now, allocated if need be. The region keeps that memory alive."""
        return self._region_in(self._storage._bytes())

    def _region_to_read(self) -> Region:
        return self._region_in(self._storage._bytes_to_read())

    def _region_in(self, memory: Region) -> Region:
        shape, strides, offset = self._layout
        dtype = self._dtype
        address = memory.address + offset * dtype.itemsize
        byte_strides = [each * dtype.itemsize for each in strides]
        region = Region(memory.place, address, shape, tuple(byte_strides), dtype, memory.owner, 0, memory.readonly)
        return derived(memory, region)

    def _resize_problem(self, shape: Shape, *, any_rank: bool = True) -> str | None:
        """Why it cannot take `shape`, if it cannot. `any_rank` lets an unbounded one change rank, as a copy may."""
        sizing, layout = self._sizing, self._layout
        if shape == layout.shape:
            return None
        if sizing is None:
            return "it is a view, whose shape is fixed"
        if sizing.dynamism == "static":
            return "it is static"
        if len(shape) != len(layout.shape) and not (any_rank and sizing.dynamism == "unbounded"):
            return f"its rank is fixed at {len(layout.shape)}, and cannot become {len(shape)}"
        if sizing.dynamism == "bounded" and prod(shape) > sizing.bound:
            return f"it is bounded at {sizing.bound} elements, and {prod(shape)} are needed"
        if not is_dense(layout.shape, layout.strides):
            return f"with strides {layout.strides} it does not fill one block of memory"
        return None

    def _resize_for_copy(self, shape: Shape, order: Shape | None) -> None:
        """Take the shape and dim order of a copy that will overwrite every element."""
        self._take_shape(shape, tuple(range(len(shape))) if order is None else order, kept_bytes=0)

    def _set_lod(self, lod: Lod | None) -> None:
        self._lod = lod


def empty(
    shape: int | Iterable[int],
    dtype: DTypeLike,
    place: PlaceLike = "cpu",
    *,
    dim_order: Iterable[int] | None = None,
    dynamism: Dynamism = "unbounded",
) -> Tensor:
    """Make a tensor whose memory is allocated when it is first used, and reads as zeros until it is written.

    Args:
        shape: The size of each dim.
        dtype: A name such as ``"bfloat16"``, or a dtype of NumPy, JAX or PyTorch.
        place: Where the memory will live.
        dim_order: The dims as they nest in memory, outermost first. The default is row-major.
        dynamism: What ``resize`` may do. ``"static"`` keeps this shape, ``"bounded"`` allows at most this many
            elements, and ``"unbounded"`` allows any number.

    Raises:
        TypeError: ``dtype`` is not a dtype, or a size is not an integer.
        ValueError: The shape, the dim order or the dynamism is not valid.
        PlaceError: The place cannot be used on this machine.

    Example:
        >>> at.empty((2, 3), "float32", "pinned")
        <Tensor float32[2, 3] on pinned, uninitialized>
    """
    element = as_dtype(dtype)
    shape = _shape_for(shape, element)
    order = tuple(range(len(shape))) if dim_order is None else as_ints(dim_order, "a dim order")
    if dynamism not in get_args(Dynamism):
        raise ValueError(f"dynamism is {dynamism!r}; it must be one of {', '.join(map(repr, get_args(Dynamism)))}")
    layout, size = Layout(shape, strides_for(shape, order)), prod(shape)
    storage = Storage(usable_place(place), size * element.itemsize)
    return _bound(storage, layout, element, None, Sizing(size, dynamism, size, order))


def _bound(storage: Storage, layout: Layout, dtype: DType, lod: Lod | None, sizing: Sizing | None) -> Tensor:
    tensor = _new(Tensor)
    tensor._storage, tensor._layout, tensor._dtype = storage, layout, dtype
    tensor._lod, tensor._sizing, tensor._base = lod, sizing, None
    return tensor


def _restored(
    shape: Shape,
    dtype: DTypeLike,
    place: Place,
    order: Shape,
    dynamism: Dynamism,
    bound: int,
    lod: Lod | None,
    values: npt.NDArray[Any] | None,
) -> Tensor:
    tensor = empty(shape, dtype, place, dim_order=order)
    tensor._lod, tensor._sizing = lod, Sizing(tensor.size, dynamism, bound, order)
    if values is not None:
        tensor.copy_data(values).result()
    return tensor


def _shape_for(shape: int | Iterable[int], dtype: DType) -> Shape:
    sizes = checked_shape(shape)
    if prod(filter(None, sizes)) * dtype.itemsize > INT64_MAX:
        raise ValueError(f"shape {sizes} of {dtype.name} is too large: it needs more than {INT64_MAX} bytes")
    return sizes


def _source_tensor(value: Array, action: str) -> Tensor:
    """A tensor on the memory of any array or Python buffer."""
    if isinstance(value, Tensor):
        return value
    found = describe_foreign(value)
    if found is not None:
        return Tensor._borrowing(*found)
    try:
        view = memoryview(value)
    except TypeError:
        raise TypeError(f"{action} takes a tensor, an array or a buffer, not a {type(value).__name__}") from None
    if not view.c_contiguous:
        raise ValueError(f"{action} needs a buffer without gaps, not one with strides of {view.strides} bytes")
    return Tensor._borrowing(region_of_array(np.frombuffer(view, np.uint8)), "buffer")


def _check_dense(action: str, role: str, layout: Layout) -> None:
    if not is_dense(layout.shape, layout.strides):
        raise ValueError(
            f"{action} needs {role} to be dense, filling one block of memory, but it has shape {layout.shape} "
            f"and strides {layout.strides}; tensor_copy takes any strides"
        )
