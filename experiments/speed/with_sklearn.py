"""The contender in scikit-learn, which has no convolutions and no GPU."""

from typing import Any

from sklearn.neural_network import MLPClassifier

from experiments.speed.race import Contender
from experiments.speed.workloads import CLASSES, Workload


def scikit_learn(work: Workload) -> Contender:
    """`MLPClassifier`, without its default momentum and penalty."""
    model = MLPClassifier(
        work.hidden,
        solver=work.optimizer,
        alpha=0,
        batch_size=work.batch,
        learning_rate_init=work.rate,
        shuffle=work.batch < work.examples,
        momentum=0,
        nesterovs_momentum=False,
    )
    x, labels = work.data()
    model.partial_fit(x[: work.batch], labels[: work.batch], classes=range(CLASSES))  # allocates
    layers = work.weights().values()
    model.coefs_, model.intercepts_ = ([layer[name] for layer in layers] for name in "wb")

    def epoch() -> Any:
        return model.partial_fit(x, labels).intercepts_[-1]

    return Contender(epoch, work.examples)
