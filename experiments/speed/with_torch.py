"""The contenders in PyTorch, on the GPU if JAX is."""

import math
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from experiments.speed.race import Contender
from experiments.speed.workloads import Workload


def pytorch(work: Workload, compiled: bool = False) -> Contender:
    """Eager or under `torch.compile`, with images stored channels last, its faster layout."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda":  # JAX's defaults there are TF32 and tuned convolutions
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    model = _model(work).to(device, memory_format=torch.channels_last)
    kind = torch.optim.SGD if work.optimizer == "sgd" else torch.optim.Adam
    optimizer = kind(model.parameters(), work.rate, fused=True)
    x, labels = (torch.from_numpy(array).to(device) for array in work.data())
    x, labels = x.movedim(-1, 1), labels.long()

    def loss(x: Any, labels: Any) -> Any:
        return nn.functional.cross_entropy(model(x), labels)

    if compiled:
        torch.compiler.reset()  # or it would count the workloads towards its limit on recompiling
    cost = torch.compile(loss, dynamic=False) if compiled else loss

    def epoch() -> Any:
        batches = [slice(None)]
        if work.batch < work.examples:
            batches = torch.randperm(work.examples, device=device).split(work.batch)
        for rows in batches:
            optimizer.zero_grad()
            cost(x[rows], labels[rows]).backward()
            optimizer.step()
        return model[0].bias.detach().cpu().numpy()

    return Contender(epoch, work.examples)


def _model(work: Workload) -> Any:
    layers, weights = [], work.weights()
    for (w, _), (features, kernel, padding) in zip(weights, work.convs, strict=False):
        conv = nn.Conv2d(w.shape[2], features, kernel, padding=kernel // 2 * (padding == "SAME"))
        layers += [_filled(conv, w.transpose(3, 2, 0, 1)), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    dense = [w for w, _ in weights[len(work.convs) :]]
    if work.convs:  # PyTorch flattens with the channels first
        layers.append(nn.Flatten())
        by_pixel = dense[0].reshape(-1, work.convs[-1][0], dense[0].shape[1])
        dense[0] = by_pixel.swapaxes(0, 1).reshape(math.prod(by_pixel.shape[:2]), -1)
    for w in dense:
        layers += [_filled(nn.Linear(*w.shape), w.T), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def _filled(layer: Any, weight: np.ndarray) -> Any:
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.zeros(len(weight))})
    return layer
