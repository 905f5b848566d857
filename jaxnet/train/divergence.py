"""Why training stopped being finite."""

from jaxnet.train.data.checks import explain_non_finite
from jaxnet.train.data.source import Source
from jaxnet.train.errors import DivergenceError
from jaxnet.train.run import Progress, Run
from jaxnet.train.steps import Plan


def diagnosed(plan: Plan, start: Run, last: Progress, source: Source) -> DivergenceError:
    """The error for an epoch that diverged after `last`. Bad data raises a `ValueError`."""
    for part, _ in source.parts(256, int(last.run.epoch)):
        explain_non_finite(source.name, plan.model, start.params, part, start.mode())
    return DivergenceError(last.run, last.history)
