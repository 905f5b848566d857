"""What a report calls the tensors that a function reads beside its arguments."""

from collections.abc import Sequence

from jaxnet.check.access.adapters import is_tensor
from jaxnet.check.pytorch.calls import Call
from jaxnet.check.pytorch.graphs import Module, Tensor
from jaxnet.check.pytorch.loans import state_of
from jaxnet.check.signatures import closed_over, is_module, parameter_names


def names_for(
    call: Call, called: Sequence[Module], read: Sequence[Tensor], others: Sequence[Tensor]
) -> dict[int, str]:
    """A name of its own for each tensor, by its `id`.

    It is that in `named_parameters()`, after the module's unless all that are `read` have the same.
    """
    variables = dict(zip(parameter_names(call.f, len(call.args)), call.args, strict=True))
    variables |= closed_over(call.f)
    modules = [(name, value) for name, value in variables.items() if is_module(value)]
    modules += [(type(root).__name__, root) for root in called]
    homes: dict[int, tuple[str, int, str]] = {}
    for owner, module in sorted(modules, key=lambda pair: -len(state_of(pair[1]))):
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            homes.setdefault(id(tensor), (owner, id(module), name))
    used = {homes[id(tensor)][1] for tensor in read if id(tensor) in homes}
    names = {id(value): name for name, value in variables.items() if is_tensor(value)}
    for key, (owner, module, name) in homes.items():
        names[key] = name if used == {module} else f"{owner}.{name}"
    unique, taken = dict[int, str](), set[str]()
    for key, tensor in {id(tensor): tensor for tensor in (*read, *others)}.items():
        name = names.get(key, f"tensor{list(tensor.shape)}")
        unique[key] = f"{name} #{len(unique)}" if name in taken else name
        taken.add(name)
    return unique
