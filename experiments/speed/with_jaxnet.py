"""jaxnet through each of its interfaces, with the default settings but for the progress bar."""

from typing import Any

import jax
import optax

import jaxnet as jn
from experiments.speed.race import Contender
from experiments.speed.workloads import Workload


def set_up(work: Workload) -> tuple[jn.Descent, jn.Run]:
    """The workload in jaxnet's terms."""
    objective = jn.Objective(
        jn.mixed(work.net()) if work.mixed else work.net(), jn.SoftmaxCrossEntropy()
    )
    optimizer = getattr(optax, work.optimizer)(work.rate)
    descent = jn.Descent(objective, optimizer, batch_size=work.batch)
    return descent, descent.init(work.weights(), jax.random.key(0))


class Jaxnet:
    """Each method is an interface, as in the peers. Those that train return the head's bias."""

    def __init__(self, work: Workload) -> None:
        self.work, self.data = work, jax.device_put(work.data())
        self.descent, self.run = set_up(work)
        self.objective: Any = self.descent.objective

    def predict(self, x: Any) -> Any:
        return jn.predict(self.objective.net, self.run, x).block_until_ready()

    def evaluate(self) -> float:
        return float(jn.evaluate(self.objective, self.run, self.data))

    def steps(self, batches: list[Any]) -> Any:
        for batch in batches:
            self.run, _ = self.descent.step(self.run, batch)
        return self._bias()

    def epoch(self, data: Any = None, **options: Any) -> Any:
        data = self.data if data is None else data
        self.run, _ = jn.fit(self.descent, self.run, data, epochs=1, progress=False, **options)
        return self._bias()

    def watched_epoch(self) -> Any:
        return self.epoch(validation=self.data, metrics={"accuracy": jn.accuracy})

    def stream(self, batches: list[Any]) -> Any:
        return self.epoch(lambda epoch: batches)

    def _bias(self) -> Any:
        return jax.block_until_ready(self.run.params)["head"]["b"]


def fit(work: Workload) -> Contender:
    """One call of `fit` for one epoch."""
    return Contender(Jaxnet(work).epoch, work.examples)
