"""`as_tensor` and `from_dlpack`: a `Tensor` on another library's memory."""

from collections.abc import Iterable

from asynctensor._interop.frameworks.registry import describe_for_tensor, framework_of
from asynctensor._tensor.dlpack_import import is_capsule, region_of_capsule
from asynctensor._tensor.tensor import Tensor
from asynctensor._types import Array
from asynctensor.layout._lod import checked_lod


def as_tensor(array: Array, *, lod: Iterable[Iterable[int]] | None = None) -> Tensor:
    """Make a ``Tensor`` that shares the memory of an array, and keeps it alive.

    Args:
        array: An array of NumPy, CuPy, PyTorch, JAX or Paddle, or anything with DLPack or an array interface.
        lod: Levels of offsets that divide the rows into nested sequences. By default the array's own are kept.

    Raises:
        TypeError: ``array`` is not an array, or is of a kind or dtype that is not supported.
        ValueError: ``lod`` does not fit the rows, or the array has no memory.

    Example:
        >>> sentences = at.as_tensor(np.zeros((5, 8)), lod=[[0, 2, 5]])
    """
    if isinstance(array, Tensor):
        if lod is None:
            return array
        view = array[...]
        view._set_lod(checked_lod(lod, array.shape))
        return view
    framework = framework_of(array)
    found = describe_for_tensor(array)
    if framework is None or found is None:
        hint = "from_dlpack takes capsules" if is_capsule(array) else "numpy.asarray can make one"
        raise TypeError(f"as_tensor shares an array's memory, and a {type(array).__name__} is not an array; {hint}")
    region, lender = found
    return Tensor._borrowing(
        region, lender, framework.lod_all([array])[0] if lod is None else checked_lod(lod, region.shape)
    )


def from_dlpack(x: Array) -> Tensor:
    """Make a ``Tensor`` that shares the memory of a DLPack object.

    Args:
        x: An object with ``__dlpack__``, or a DLPack capsule, which this uses up.

    Raises:
        TypeError: ``x`` is neither.

    Example:
        >>> tensor = at.from_dlpack(torch.ones(3))
    """
    if is_capsule(x):
        return Tensor._borrowing(region_of_capsule(x), "foreign")
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack takes a DLPack capsule or an object with __dlpack__, not a {type(x).__name__}")
    return x[...] if isinstance(x, Tensor) else as_tensor(x)
