"""`Publisher`, whose work `publishing.py` does."""

import os
from collections.abc import Mapping
from typing import Any, final

from asynctensor._background import BackgroundWriter, WriterBlock, not_reentrant
from asynctensor._interop.results import cast_dtype
from asynctensor._publish.gathering import Gatherer, has_dtensors
from asynctensor._publish.publishing import Publication, VersionWriter
from asynctensor._publish.root import Root
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.transfer import Transfer
from asynctensor._types import DTypeLike, Tree


@final
class Publisher(WriterBlock):
    """Publishes versions of a model's weights for any number of ``Subscriber`` objects, mostly as small deltas.

    It holds up to two host copies of the published weights. Leaving a ``with`` or ``async with`` block waits for the
    last version, and frees the lock and that memory.

    Args:
        root: The folder or URL that holds the versions. One Publisher at a time may publish there.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        full_every: The most versions from one full copy to the next. One comes sooner if the deltas outweigh it.
        keep: How many full copies stay, with the deltas after them.
        storage_options: Options for the store behind a URL, such as credentials.

    Raises:
        TypeError: ``root`` is not a path or a URL, or a count is not a whole number.
        ValueError: ``root`` is on a web server, a count is less than 1, or ``dtype`` is not floating-point.

    Example:
        >>> async with at.Publisher("weights", dtype="bfloat16") as publisher:
        ...     for step in range(1000):
        ...         train_one_step()
        ...         await publisher.publish(model.state_dict())
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        dtype: DTypeLike = None,
        full_every: int = 50,
        keep: int = 2,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._root = Root(root, storage_options)
        self._dtype = cast_dtype(dtype)
        self._versions = VersionWriter(
            self._root, whole_number("full_every", full_every, least=1), whole_number("keep", keep, least=1)
        )
        self._writer = BackgroundWriter(self._root.name, kind="publication", on_close=self._versions.close)
        self._gatherer = Gatherer(self._root.name, self._dtype)

    def publish(self, tree: Tree) -> Transfer[Transfer[int]]:
        """Start to publish a tree as the next version.

        The first version of a Publisher is a full copy, and so is one that follows a failure or a change of names,
        shapes or dtypes. A call first waits for the one before it. If that failed and nobody has seen the error, this
        one raises it and publishes nothing.

        Args:
            tree: An array, or a tree of mappings, lists and tuples that holds arrays and plain values. If it has
                ``DTensor``s, every rank must make this call, which then blocks until the first has gathered them.

        Returns:
            A transfer that is done when ``tree`` may change again. Its result is another transfer, which gives the
            number of the version once subscribers can see it.

        Raises:
            TypeError: The tree has a leaf or a key that cannot be stored.
            ValueError: Two leaves have the same name, or safetensors has no type for an array.
            BlockingIOError: Another Publisher is publishing to the root. One of the transfers raises this.

        Example:
            >>> pending = await publisher.publish(model.state_dict())  # training may go on
            >>> version = await pending
        """
        if has_dtensors(tree):
            return self._gatherer.publish(tree, self._publish_here)
        return self._publish_here(tree)

    @not_reentrant()
    def _publish_here(self, tree: Tree) -> Transfer[Transfer[int]]:
        publication = Publication(self._versions, tree, self._dtype)
        label = f"the publication to {self._root.name}"
        return self._writer.start(label, publication.snapshot, publication.run, self._root.location)

    def _close(self) -> Transfer[None]:
        return self._gatherer.close(self._writer)

    def __repr__(self) -> str:
        return f"<Publisher {self._root.name}>"
