"""JAX arrays. They cannot change, so one that is still being computed is looked at later, off the loop."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from asynctensor._devices.cuda import device_array, on_device
from asynctensor._devices.host import HOST_ALIGNMENT
from asynctensor._devices.place import CPU, Place
from asynctensor._devices.registry import backend_of, frameworks_on, gpu_place
from asynctensor._engine.allocate import allocate
from asynctensor._engine.plans.in_place import allocate_for
from asynctensor._engine.region import Region, Shape, region_of_array
from asynctensor._engine.regions import Regions, distinct
from asynctensor._interop.frameworks.base import Framework
from asynctensor._runtime.modes import jax_x64
from asynctensor._tensor.dlpack_import import TYPE_CODES, open_capsule, region_of_producer
from asynctensor._types import Array, Stream
from asynctensor.layout._dtypes import DType, from_numpy
from asynctensor.layout._lod import Lod

_STOPOVER_SHARE = 1 / 16  # of a GPU's memory; arbitrary, but well within the quarter that JAX leaves


class JaxArrays(Framework):
    name = module = "jax"
    can_place_results = finishes_late = True

    def describe(self, array: Array) -> Region:
        import jax

        if isinstance(array, jax.core.Tracer) or not isinstance(array.dtype, np.dtype):
            raise TypeError("a traced value or a PRNG key has no plain data; for a key, pass jax.random.key_data(key)")
        if array.is_deleted() or not array.is_fully_addressable:
            raise ValueError("its buffer was deleted or donated, or belongs partly to other processes")
        device, *others = array.devices()
        on_gpu = not others and device.platform == "gpu"
        place = gpu_place(device.local_hardware_id) if on_gpu else CPU
        if not others and device.platform == "cpu" and array.is_ready():
            return _look_at(array, place)
        region = Region(place, 0, tuple(array.shape), None, from_numpy(array.dtype), array, readonly=True)
        is_split = bool(others) and array.size and not array.is_fully_replicated
        region.resolve = partial(_gather, array) if is_split else partial(_look_at, array, place)
        return region

    def lives_on(self, place: Place) -> bool:
        import jax

        return place is CPU or (self.name in frameworks_on(place) and jax.default_backend() == "gpu")

    def check_dtype(self, dtype: DType) -> None:
        import jax

        if dtype.kind == "V":
            raise TypeError(f"JAX has no dtype for {dtype.name}")
        if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
            raise TypeError(f"JAX would narrow {dtype.name}; set jax_enable_x64, or choose another framework")

    def allocate(self, place: Place, shape: Shape, dtype: DType, order: Shape | None, stream: Stream) -> Region:
        """In C order, the only one that JAX takes. On a GPU this is a stopover, which `finish` copies from."""
        if place.is_host:
            return allocate(place, shape, dtype)
        # All that a transfer brings is held until its end, and JAX may have set most of the GPU aside for itself.
        nbytes = math.prod(shape) * dtype.itemsize
        free, total = backend_of(place).free_memory(place.index) or (0, 0)
        fits = _Stopover.on_gpus + nbytes <= total * _STOPOVER_SHARE and 2 * nbytes < free
        region = allocate(place, shape, dtype, None, stream) if fits else allocate(CPU, shape, dtype)
        region.owner = _Stopover(place.index, region.owner, nbytes if fits else 0)
        return region

    def allocate_for_read(self, offset: int, shape: Shape, dtype: DType) -> Region:
        return allocate_for(offset, shape, dtype, HOST_ALIGNMENT)

    def finish_all(self, regions: Regions, lods: list[Lod | None]) -> list[Array]:
        import jax

        # The dtypes were checked in the caller's mode, which this thread lacks.
        narrows = any(jax.dtypes.canonicalize_dtype(each.numpy) != each.numpy for each in distinct(regions.dtypes))
        with jax_x64(True) if narrows else nullcontext():
            return list(map(self._finish, regions, lods))

    def _finish(self, region: Region, lod: Lod | None) -> Array:
        import jax

        if region.place.is_host and isinstance(region.owner, _Stopover):
            (gpu,) = (each for each in jax.local_devices() if each.local_hardware_id == region.owner.device)
            return jax.device_put(region.array(), gpu).block_until_ready()
        if region.place.is_host:
            # Not committed where the CPU is all there is, since `jit` refuses that beside a sharded argument.
            with jax.default_device(cpu := jax.local_devices(backend="cpu")[0]):
                return jax.device_put(region.array(), None if jax.default_backend() == "cpu" else cpu, may_alias=True)
        bits = np.dtype(np.complex128) if region.dtype.itemsize == 16 else region.dtype.bits
        device = region.place.index
        with on_device(device):  # CuPy orders JAX's stream after the current one, which must be of the same device
            raw = device_array(device, region.address, region.shape, region.byte_strides, bits, region.owner)
            imported = jax.dlpack.from_dlpack(_Retyped(raw, region.dtype))
            # XLA lets go of imported memory once its last use is queued, when our pool would hand it out again.
            return jax.numpy.copy(imported).block_until_ready()


class _Stopover:
    """Owns memory, on the host or on `device`, whose values are to end in JAX's own memory on `device`."""

    on_gpus = 0  # the bytes of them all; only an estimate, as threads may race

    def __init__(self, device: int, memory: object, gpu_bytes: int) -> None:
        self.device = device
        self._memory = memory
        self._gpu_bytes = gpu_bytes
        _Stopover.on_gpus += gpu_bytes

    def __del__(self) -> None:
        type(self).on_gpus -= self._gpu_bytes


def _look_at(array: Array, place: Place) -> Region:
    # Either way JAX counts us as a user of the buffer, so a donation cannot take it away.
    region = region_of_array(np.asarray(array)) if place.is_host else region_of_producer(array.block_until_ready())
    region.readonly = True
    return region


def _gather(array: Array) -> Region:
    """`np.asarray` would fill small pages, and leave its copy in the array for as long as that lives."""
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    for shard in shards:
        shard.data.copy_to_host_async()
    region = allocate(CPU, tuple(array.shape), from_numpy(array.dtype))
    whole = region.array()
    for shard in shards:
        whole[shard.index] = np.asarray(shard.data)
    region.readonly = True
    return region


class _Retyped:
    """CuPy exports neither fp8 nor every bfloat16, so it exports unsigned bits and the capsule is relabelled."""

    def __init__(self, array: Array, dtype: DType) -> None:
        self._array = array
        self._code = TYPE_CODES[dtype.name]

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: object) -> Any:
        capsule = self._array.__dlpack__(**options)
        open_capsule(capsule)[0].code = self._code
        return capsule
