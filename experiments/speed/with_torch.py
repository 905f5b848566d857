"""The peer in PyTorch, on the GPU if JAX is."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import jaxnet as jn
from experiments.speed.workloads import Workload


class PyTorch:
    """The interfaces of `Jaxnet`, with images stored channels last, its faster layout.

    It is eager unless `compiled`. Without training, it takes `reach` examples at a time.
    """

    def __init__(self, work: Workload, reach: int = 256, compiled: bool = False) -> None:
        self.work, self.reach = work, reach
        self.device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        if self.device == "cuda":  # JAX's defaults there are TF32 and tuned convolutions
            is_exact = jax.config.values["jax_default_matmul_precision"] == "highest"
            torch.set_float32_matmul_precision("highest" if is_exact else "high")
            torch.backends.cudnn.allow_tf32 = not is_exact
            torch.backends.cudnn.benchmark = True
        self.model = _module(work.net(), work.weights())
        self.model.to(self.device, memory_format=torch.channels_last).eval()
        kind = torch.optim.SGD if work.optimizer == "sgd" else torch.optim.Adam
        self.optimizer = kind(self.model.parameters(), work.rate, fused=True)
        self.data = self._tensors(work.data())

        def score(x: Any, labels: Any) -> Any:
            with torch.autocast(self.device, torch.bfloat16, work.mixed):
                return cross_entropy(y := self.model(x), labels), y

        self._score = compile_for(self.device, score) if compiled else score

    def predict(self, x: Any) -> Any:
        with torch.inference_mode():
            if len(x) <= self.reach:
                return self.model(x).cpu()
            return torch.cat([self.model(part) for part in x.split(self.reach)]).cpu()

    def evaluate(self) -> float:
        return float(cross_entropy(self.predict(self.data[0]), self.data[1].cpu()))

    def steps(self, batches: Iterable[Any], watched: bool = False) -> Any:
        self.model.train()
        right = 0
        for x, labels in batches:
            self.optimizer.zero_grad()
            value, y = self._score(x, labels)
            value.backward()
            self.optimizer.step()
            right += (y.argmax(1) == labels).sum() if watched else 0
        return self.model.eval()[-1].bias.detach().cpu().numpy()

    def epoch(self, watched: bool = False) -> Any:
        (x, labels), order = self.data, [slice(None)]
        if self.work.batch < self.work.examples:
            order = torch.randperm(self.work.examples, device=self.device).split(self.work.batch)
        return self.steps(((x[rows], labels[rows]) for rows in order), watched)

    def watched_epoch(self) -> Any:
        return self.epoch(watched=True), self.evaluate()

    def stream(self, batches: list[Any]) -> Any:
        return self.steps(map(self._tensors, batches))

    def _tensors(self, batch: Any) -> Any:
        x, labels = (torch.from_numpy(array).to(self.device) for array in batch)
        return x.movedim(-1, 1), labels.long()


def compile_for(device: str, f: Any) -> Any:
    """`torch.compile`, on a GPU with CUDA graphs."""
    torch.compiler.reset()  # or the workloads would count towards its limit on recompiling
    return torch.compile(f, dynamic=False, mode="reduce-overhead" if device == "cuda" else None)


class _Sum(nn.ModuleList):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        first, second = self
        return first(x).add_(second(x))


class _Flatten(nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return x.movedim(1, -1).flatten(1)  # which copies nothing of images stored channels last


def _module(layer: Any, params: Any) -> Any:
    match layer:
        case jn.Dense():
            return _filled(nn.Linear(*params["w"].shape), params["w"].T)
        case jn.Conv():
            padding = 0 if layer.padding == "VALID" else len(params["w"]) // 2
            settings = *params["w"].shape[2:], layer.kernel, layer.stride, padding
            return _filled(nn.Conv2d(*settings, bias=layer.bias), params["w"].transpose(3, 2, 0, 1))
        case jn.BatchNorm():
            return nn.BatchNorm2d(len(params["scale"]))
        case jn.Relu():
            return nn.ReLU(inplace=True)
        case jn.MaxPool():
            return nn.MaxPool2d(layer.window)
        case jn.MeanPool():
            return nn.AdaptiveAvgPool2d(1)
        case jn.Flatten():
            return _Flatten()
    children = [_module(child, params.get(name, {})) for name, child in layer.children]
    if type(layer) is jn.Residual:
        return _Sum([nn.Sequential(*children), nn.Identity()])
    return _Sum(children) if type(layer) is jn.Sum else nn.Sequential(*children)


def _filled(layer: Any, weight: np.ndarray) -> Any:
    bias = {} if layer.bias is None else {"bias": torch.zeros(len(weight))}
    layer.load_state_dict({"weight": torch.tensor(weight), **bias})
    return layer
