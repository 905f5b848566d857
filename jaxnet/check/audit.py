"""Find every hand-written rule that a program differentiates, and check each on its own."""

from collections.abc import Callable, Iterable

from jaxnet.check.access.compiled import settings
from jaxnet.check.access.tensors import is_pytorch
from jaxnet.check.attempts import public
from jaxnet.check.auditing import in_jax
from jaxnet.check.auditing.rules import Auditor, aliases, merged
from jaxnet.check.reports.report import Report, conclude
from jaxnet.check.reports.row import Row, inexact_names
from jaxnet.check.uses.table import skip_uses
from jaxnet.core.trees import Tree
from jaxnet.core.validate import require_number


@public
def audit(
    f: Callable[..., Tree],
    *args: Tree,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    rtol: float | None = None,
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check every hand-written rule between `args` and `f(*args)`, at the values that it gets.

    A rule is a `custom_vjp`, `custom_jvp`, `custom_linear_solve`, `custom_root` or `linear_call`,
    or a primitive from outside JAX. In PyTorch it is an `autograd.Function` or a registered
    operator. Its rows are named `name at file:line`. One that could not be checked is listed as
    inconclusive.

    Args:
        f: Any function that JAX can trace, such as a Flax or Equinox loss, or any PyTorch
            function or module.
        args: Its arguments.
        inexact: Rules that differ from the true gradient on purpose, by function or full name.
        rtol: The relative error to accept of each rule, such as a solver's tolerance.
        skip: The uses that the rules do not promise to serve.
        seed: The seed of the random cotangents and probes.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    if rtol is not None:
        require_number("rtol", rtol, least=0)
    skip_uses(skip)
    find = in_jax.find
    if is_pytorch(f, args):
        from jaxnet.check.auditing.in_pytorch import find
    with settings(wide=False):
        rules, names, others = find(f, args, seed)
        on_purpose = inexact_names(inexact, [alias for name in names for alias in aliases(name)])
        rows = merged(Auditor(on_purpose, rtol, seed).rows(rules) + others)
    if not rules and not any(row.fails for row in rows):
        rows.insert(0, Row("inconclusive", "audit", hint=_NO_GRADIENT if names else _NO_RULES))
    return conclude(rows, raises)


_NO_GRADIENT = (
    "the program has hand-written rules, but no gradient passes through any of them on its way "
    "to the arguments. Pass the parameters among the arguments"
)
_NO_RULES = (
    "the program has no hand-written rule, so there is nothing to audit: its gradient is "
    "autodiff's own. check_vjp checks that gradient as a whole"
)
