"""What makes a call of `fit` the same call: its start, its data and what it computes."""

import functools
import hashlib
import json
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.programs.digest import Digest, joined, output_digests
from jaxnet.core.programs.jitted import specs
from jaxnet.core.sharding import with_automatic_axes
from jaxnet.core.trees import Tree, float_info, is_inexact, is_real, refill
from jaxnet.fast import cudnn
from jaxnet.objective import Batch
from jaxnet.train.checkpoints.storage import as_text, tree_digest
from jaxnet.train.data.source import Source
from jaxnet.train.data.stream import Stream
from jaxnet.train.devices.mesh import on_host
from jaxnet.train.evaluate import tally_all
from jaxnet.train.run import Run
from jaxnet.train.steps import Plan, step_mode, update
from jaxnet.train.stopping import EarlyStopping

Notes = dict[str, np.ndarray]

FACTS = {
    "start": "start (the network's parameters or state, the key, or the optimiser's state)",
    "data": "data",
    "validation": "validation data",
    "batch_size": "batch size",
    "striped": "order of examples (that of a large memory-mapped array differs from memory's)",
    "l2": "l2",
    "metric_names": "set of metrics",
    "stop": "rule for early stopping",
}
"""The notes that must be equal in any version, and what a message calls them."""

PROGRAMS = {
    "objective": "network or loss",
    "optimizer": "optimiser or schedule",
    "measures": "metric, or another way to evaluate",
}
"""The digests of traced code. Each is named only if those before it, which it contains, agree."""

TRACERS = ("jax", "optax", "flax", "equinox")
"""The packages whose version decides how the same script is traced."""

START_TOLERANCE = 2e-6
"""The relative change in a starting leaf that rounding explains. JAX's normal draws differ in
their last bits between releases and between kinds of device."""

NOISE = np.random.RandomState(0).uniform(-1, 1, 4093).astype(np.float32)  # a frozen stream


class Identity:
    """The notes by which a file is recognised.

    Attributes:
        notes: The arrays to store.
        complete: Whether the digests cover all of the computation.
    """

    def __init__(
        self,
        plan: Plan,
        start: Run,
        data: Source,
        validation: Source | None,
        stop: EarlyStopping | None,
    ) -> None:
        model = replace(plan.model, metrics=tuple(sorted(plan.model.metrics)))
        self._plan, self._start = replace(plan, model=model), specs(start)
        self._by_shape: dict[str, str] = {}
        sizes = data.batch_sizes(plan, start)
        batches = [specs(data.like, size) for size in sizes if size]
        programs, results = self._traced(batches, validation and validation.like)
        names = sorted(results["measures"][0][0].sums.keys() - {"loss"})
        floats = list(filter(is_inexact, jax.tree.leaves(start)))

        self.complete = all(program.complete for program in programs.values())
        self._eps = max((float(float_info(jnp.result_type(a)).eps) for a in floats), default=0)
        self.notes: Notes = {
            "start": tree_digest(jax.tree.map(_without_floats, start)),
            "start_floats": np.array([_random_sums(leaf) for leaf in floats]).reshape(-1, 16),
            "data": tree_digest(_arrays(data)),
            "validation": tree_digest(validation and _arrays(validation)),
            "batch_size": np.array(sizes[0], np.int64),
            "striped": np.array(data.arrays is not None and not data.fits),
            "l2": np.array(getattr(plan.model.objective, "l2", 0), np.float64),
            "metric_names": as_text(names),
            "stop": as_text(
                stop and [int(stop.patience), stop.monitor, stop.mode, float(stop.min_delta)]
            ),
            "versions": as_text(_versions()),
            **{name: np.frombuffer(program.sha, np.uint8) for name, program in programs.items()},
        }

    def by_shape(self, streams: Iterable[Stream]) -> dict[str, str]:
        """A digest of the computation for each shape of batch that the streams have given."""
        for stream in streams:
            for name in stream.shapes.keys() - self._by_shape.keys():
                like = stream.shapes[name]
                programs, _ = self._traced(
                    *(([like], None) if stream.name == "data" else ([], like))
                )
                self._by_shape[name] = joined(name, programs.values()).sha.hex()
        return self._by_shape

    def keep(self, by_shape: dict[str, str]) -> None:
        """Carry on the saved digests for shapes that have not come again."""
        self._by_shape = by_shape | self._by_shape

    def _traced(self, batches: list[Batch], validation: Batch) -> tuple[dict[str, Digest], Any]:
        function = partial(with_automatic_axes, partial(_results, self._plan))
        traced = jax.jit(function).trace(self._start, batches, validation)
        digests = output_digests(traced.jaxpr)
        places = refill(traced.out_info, range(len(digests)))
        parts = {name: [digests[i] for i in jax.tree.leaves(places[name])] for name in PROGRAMS}
        return {name: joined(name, part) for name, part in parts.items()}, traced.out_info

    def other_facts(self, saved: Notes) -> list[str]:
        """What is known to differ, in words. Version 1 had neither metrics nor early stopping."""
        saved = {
            "metric_names": as_text([]),
            "stop": as_text(None),
            "striped": self.notes["striped"],
        } | saved
        found = [name for name in FACTS if not np.array_equal(saved[name], self.notes[name])]
        if "start" not in found:
            then, now = (
                np.nan_to_num(n["start_floats"], posinf=0, neginf=0) for n in (saved, self.notes)
            )
            distance, size = (np.linalg.norm(a, axis=-1) for a in (then - now, then))
            found += ["start"] * bool((distance > max(START_TOLERANCE, self._eps) * size).any())
        return [FACTS[name] for name in found]

    def other_program(self, saved: Notes) -> str | None:
        """The first part of the computation whose digest differs, in words."""
        differing = (n for n in PROGRAMS if not np.array_equal(saved.get(n, ()), self.notes[n]))
        return next((PROGRAMS[name] for name in differing), None)

    def is_comparable(self, saved: Notes) -> bool:
        """Whether the same script would have given the same digests when `saved` was written."""
        if "versions" not in saved:
            return False
        then, now = (json.loads(notes["versions"].tobytes()) for notes in (saved, self.notes))
        return all(then[name] == now[name] for name in then.keys() & now.keys())


def _results(plan: Plan, run: Run, batches: list[Batch], validation: Batch) -> dict[str, Any]:
    """All that training computes, for each shape of batch."""
    bare = replace(plan.model, metrics=())
    gradients = [bare.backpropagate(run.params, batch, step_mode(run)) for batch in batches]
    steps = [update(plan, run, batch) for batch in batches]
    held = validation is not None and tally_all(
        plan.model, plan.validation_size, run.eval_params, validation, run.mode()
    )
    return {
        "objective": [(outcome.loss, outcome.state, grads) for outcome, grads in gradients],
        "optimizer": [new for new, _, _ in steps],
        "measures": ([tally for _, _, tally in steps], held),
    }


def _versions() -> dict[str, str]:
    found = {name: sys.modules[name].__version__ for name in TRACERS if name in sys.modules}
    setting = f"{jax.default_backend()} {jax.sharding.get_abstract_mesh().axis_sizes}"
    setting += f" {cudnn.widest_head()}"  # the card decides whether attention is traced as cuDNN's
    return found | {"jaxnet": _source_digest(), "devices": setting}


@functools.cache
def _source_digest() -> str:
    """jaxnet is installed from its repository, so its code can change while its number does not."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _random_sums(leaf: Any) -> np.ndarray:
    """Sixteen random sums of the values, which keep distances roughly as they are."""

    def weights(start: int, size: int) -> np.ndarray:
        noise = np.resize(np.roll(NOISE, -start), size).astype(np.float64)
        return np.asarray(noise + np.sign(noise))  # none is near zero

    values = np.real(on_host(leaf)).ravel()
    rows = np.pad(values, (0, -values.size % 1024)).reshape(-1, 1024)
    columns = np.einsum("i,ij", weights(2048, len(rows)), rows, dtype=np.float64)
    return np.asarray((columns * weights(0, 1024)).reshape(-1, 16).sum(0))


def _without_floats(leaf: Any) -> Tree:
    """Real floats keep only their shape and dtype."""
    return np.zeros((0, *np.shape(leaf)), jnp.result_type(leaf)) if is_real(leaf) else leaf


def _arrays(source: Source) -> Tree:
    """A stream has none, and is known by a digest of each epoch."""
    return {"stream": np.zeros(0)} if source.arrays is None else source.arrays
