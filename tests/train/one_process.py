"""One of the two processes of test_processes.py. It pickles what each call of `fit` gave."""

import io
import pickle
import signal
import sys
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

me, address, home = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])

# gloo would listen wherever the machine's name points, and JAX has no setting for that.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address
)
signal.signal(signal.SIGINT, signal.default_int_handler)

import jaxnet as jn  # noqa: E402
from jaxnet.train import trainer  # noqa: E402
from tests.train.problems import IMAGES, LABELS, cnn, files_limited_to, plain, whole_batches  # noqa: E402


class Terminal(io.StringIO):
    def isatty(self):
        return True


def train(epochs, images=IMAGES, folder=home / "checkpoints"):
    mesh = jax.make_mesh((4,), ("data",))
    try:
        result = jn.fit(*cnn(), (images, LABELS), epochs=epochs, mesh=mesh, checkpoint=folder)
    except jn.Interrupted as stop:
        return int(stop.run.epoch)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return plain(result)


def shares(epoch):
    return [jax.tree.map(lambda a: np.split(a, 2)[me], batch) for batch in whole_batches(epoch)]


def read(batches, epochs, folder=None):
    mesh = jax.make_mesh((4,), ("data",))
    try:
        return plain(
            jn.fit(*cnn(), batches, epochs=epochs, validation=batches, mesh=mesh, checkpoint=folder)
        )
    except ValueError as error:
        return str(error)


def stream():
    """One step on a batch of which each process has read only its half."""
    descent, run = cnn()
    rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    half = IMAGES[10 * me : 10 * me + 10], LABELS[10 * me : 10 * me + 10]
    with jax.set_mesh(rows.mesh):
        return plain(descent.step(run, jax.make_array_from_process_local_data(rows, half)))


trainer.STRETCH_SECONDS *= me  # left to themselves, the two would cut stretches differently
results = {"streamed": stream(), "first": train(2)}
with redirect_stderr(Terminal()) as terminal:
    results["resumed"] = train(6)
results |= {"shown": terminal.getvalue(), "fewer": train(1), "other data": train(7, IMAGES + me)}
with files_limited_to(1000):
    results["full disk"] = train(7)
results["shares"] = [read(shares, epochs, home / "stream") for epochs in (1, 3)][-1]
results["whole batches"] = read(whole_batches, 3)
results["uneven"] = read(lambda epoch: whole_batches(epoch)[me:], 1)
if me == 1:
    advance = trainer.Trainer.advance
    trainer.Trainer.advance = lambda *args: signal.raise_signal(signal.SIGINT) or advance(*args)
results["ctrl-c"] = train(10**9, folder=None)
(home / "results.pickle").write_bytes(pickle.dumps(results))
