"""Small PyTorch rules from a forward and a backward function. Without PyTorch, it skips."""

import pytest

torch = pytest.importorskip("torch")


def leaf(*shape, seed=0, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).requires_grad_()


def rule(forward, backward, name="Rule"):
    """`forward(ctx, *args)` and `backward(ctx, *dy)` as a `Function`. All tensors are saved."""

    def saving(ctx, *args):
        ctx.save_for_backward(*filter(torch.is_tensor, args))
        return forward(ctx, *args)

    methods = {"forward": staticmethod(saving), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods).apply


def product(dx=1, dw=1):
    """x * w over rows, with each gradient times a factor."""

    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dx * dy * w, dw * (dy * x).flatten(0, -2).sum(0)

    return rule(lambda ctx, x, w: x * w, backward, "Product")


class Gain(torch.nn.Module):
    def __init__(self, apply, width=4):
        super().__init__()
        self.weight, self.rule = torch.nn.Parameter(leaf(width, seed=5)), apply

    def forward(self, x):
        return self.rule(x, self.weight)


def as_dense(tensor):
    """What a kernel reads that ignores strides. Past the end lie zeros."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    memory = tensor.detach().as_strided([count], [1], 0)[tensor.storage_offset() :]
    return torch.cat([memory, tensor.new_zeros(tensor.numel())])[: tensor.numel()].view(
        tensor.shape
    )


def verdicts(report):
    return {row.leaf: row.verdict for row in report.rows}
