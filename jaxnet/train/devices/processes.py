"""The processes that train one model, and the few things they must agree on."""

import hashlib
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxnet.core.trees import Tree
from jaxnet.train.checkpoints.storage import tree_digest


class Processes:
    """The processes that own a mesh's devices. Each must make the same calls, in order.

    Attributes:
        alone: Whether this process is the only one.
        leads: Whether this is the one that writes checkpoints and shows progress.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        me = jax.process_index()
        owners = {me} if mesh is None else {device.process_index for device in mesh.devices.flat}
        self.alone, self.leads = owners == {me}, me == min(owners)
        if not self.alone and len(owners) < jax.process_count():
            raise ValueError(
                f"mesh has devices of the processes {sorted(owners)}, expected those of this "
                f"process alone or of all {jax.process_count()}"
            )

    def least(self, number: int) -> int:
        """The smallest of the processes' numbers."""
        if self.alone:
            return number
        return int(multihost_utils.process_allgather(np.int32(number)).min())

    def ratio(self, above: float, below: float) -> float:
        """The sum of the processes' first numbers over that of their second."""
        if not self.alone:
            above, below = multihost_utils.process_allgather(np.array([above, below], "f")).sum(0)
        return float(above / below)

    def require_same(self, **trees: Tree) -> None:
        """Refuse arguments that differ between processes, which would mix into nonsense."""
        if self.alone:
            return
        mine = np.stack([tree_digest(tree) for tree in trees.values()])
        differs = (multihost_utils.process_allgather(mine) != mine).any((0, 2))
        if differs.any():
            raise ValueError(
                f"{' and '.join(np.array(list(trees))[differs])} must be the same in every "
                "process: give each one all the data and the same seed, and fit splits the work"
            )

    def join(self, batches: Tree, steps: int) -> Tree:
        """The processes' stacks of `steps` batches, side by side along the axis of examples.

        Batches that are the same in all are used once. Each process ends a stream with None.
        """
        if self.alone:
            return batches
        filled = jax.tree.map(lambda a: a[:steps], batches)
        form = hashlib.sha256(repr(jax.tree.map(np.shape, filled)).encode()).digest()
        mine = np.stack([np.frombuffer(form, np.uint8), tree_digest(filled)])
        same_form, same_values = (multihost_utils.process_allgather(mine) == mine).all((0, 2))
        if not same_form:
            raise ValueError(
                "the processes read different numbers or shapes of batches, expected an equal "
                "share of every batch in each"
            )
        if same_values:
            return batches
        return jax.tree.map(
            lambda a: np.concatenate(list(a), axis=1), multihost_utils.process_allgather(batches)
        )

    def pooled_digest(self, mine: bytes) -> bytes:
        """One digest of the processes' digests. If they agree, it is that very digest."""
        if self.alone:
            return mine
        every = multihost_utils.process_allgather(np.frombuffer(mine, np.uint8))
        return mine if (every == every[0]).all() else hashlib.sha256(every.tobytes()).digest()

    def by_leader(self, work: Callable[[], bytes | None]) -> bytes | None:
        """Have the leader alone do `work`. All get its result, and all raise if it fails."""
        if self.alone:
            return work()
        try:
            result = work() if self.leads else None
        except Exception as error:  # the others must hear of it, or they would wait for ever
            _broadcast(True, f"{type(error).__name__}: {error}".encode())
            raise
        failed, message = _broadcast(False, result or b"")
        if failed:
            raise RuntimeError(f"process 0 stopped with {message.decode()}")
        return message or None


def _broadcast(flag: bool, message: bytes) -> tuple[bool, bytes]:
    """Process 0's flag and message."""
    head = multihost_utils.broadcast_one_to_all(np.array([flag, len(message)], "<i8").view("u1"))
    flag, size = np.array(head).view("<i8")
    if size:
        body = np.frombuffer(message.ljust(size), np.uint8)
        message = multihost_utils.broadcast_one_to_all(body).tobytes()
    return bool(flag), message
