"""Race language models against PyTorch and plain JAX, for pace and for memory."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

from experiments import style
from experiments.speed import sequence_models as in_jax
from experiments.speed.costs import temporary_bytes
from experiments.speed.race import Contender, race, spread
from experiments.speed.sequence_models import DECAY, RATE, Model
from experiments.speed.with_torch import compile_for

MODELS = {
    "gpt-char": Model(65, length=64, batch=12, width=128, layers=4, steps=20),
    "gpt-long": Model(65, length=1024, batch=2, width=128, layers=2, steps=5),
    "gpt-vocabulary": Model(50257, length=128, batch=8, width=128, layers=2, steps=3),
    "lstm-64": Model(65, length=128, batch=16, width=64, layers=0, steps=40),
    "lstm-256": Model(65, length=64, batch=32, width=256, layers=0, steps=20),
}


def pytorch(model: Model, compiled: bool = False) -> Contender:
    """Eager unless `compiled`, with its fused attention, LSTM and AdamW, on the GPU if JAX is."""
    device, weights = "cuda" if jax.default_backend() == "gpu" else "cpu", model.weights()
    lstm = torch.nn.LSTM(model.width, model.width, batch_first=True, device=device)
    if cell := weights.pop("lstm", None):
        arrays = cell["w"].T, cell["u"].T, cell["b"], 0 * cell["b"]
        lstm.load_state_dict(dict(zip(lstm.state_dict(), map(torch.tensor, arrays), strict=True)))
        lstm.bias_hh_l0.requires_grad_(False)
    params = jax.tree.map(lambda a: torch.tensor(a, device=device, requires_grad=True), weights)
    trained = [*jax.tree.leaves(params), *lstm.parameters()]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=DECAY, fused=True)
    xs, ys = (torch.tensor(a, device=device).long().split(model.batch) for a in model.data())

    def logits(tokens: Any) -> Any:
        x = functional.embedding(tokens, params["tokens"]["w"])
        if not model.layers:
            return lstm(x)[0] @ params["head"]["w"]
        x = x + params["places"]["w"]
        for i in range(model.layers):
            x = _block(params[f"block_{i}"], x, model.heads)
        return functional.linear(_norm(params["norm"], x), params["tokens"]["w"])

    def loss(tokens: Any, labels: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, model.mixed):
            return functional.cross_entropy(logits(tokens).flatten(0, 1), labels.flatten())

    score = compile_for(device, loss) if compiled else loss

    def turn() -> Any:
        for tokens, labels in zip(xs, ys, strict=True):
            optimizer.zero_grad()
            score(tokens, labels).backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return params["tokens"]["w"].detach()

    return Contender(turn, model.tokens)


def _dense(params: Any, x: Any) -> Any:
    return functional.linear(x, params["w"].T, params["b"])


def _norm(params: Any, x: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], params["scale"], params["bias"])


def _block(params: Any, x: Any, heads: int) -> Any:
    mix, mlp = params["mix"], params["mlp"]
    qkv = _dense(mix["attention"]["qkv"], _norm(mix["norm"], x))
    q, k, v = qkv.unflatten(2, (3 * heads, -1)).transpose(1, 2).chunk(3, 1)
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + _dense(mix["attention"]["out"], mixed.transpose(1, 2).reshape(x.shape))
    return x + _dense(mlp["down"], functional.gelu(_dense(mlp["up"], _norm(mlp["norm"], x))))


CONTENDERS = {
    "jaxnet": in_jax.jaxnet,
    "scan": in_jax.scan,
    "step loop": in_jax.step_loop,
    "PyTorch": pytorch,
}


def pace(models: dict[str, Model], rounds: int) -> None:
    """Print each contender's tokens a second, and jaxnet's over the fastest peer's."""
    rows = []
    for name, model in models.items():
        print(f"Racing: {name}", flush=True)
        speeds = race({who: make(model) for who, make in CONTENDERS.items()}, rounds)
        usual = {who: float(np.median(speed)) for who, speed in speeds.items()}
        best = max(usual.keys() - {"jaxnet"}, key=usual.__getitem__)
        paces = (f"{speed:,.0f}" for speed in usual.values())
        rows.append([name, *paces, spread(speeds["jaxnet"] / speeds[best])])
    style.table(["tokens a second", *CONTENDERS, "over the fastest"], rows)


def memory(models: dict[str, Model]) -> None:
    """Print the temporaries of one gradient, as it is and at ten times the length."""
    rows = []
    for name, usual in models.items():
        for length in (usual.length, 10 * usual.length):
            model = replace(usual, length=length, steps=1)
            gradients = model.objective().grad, jax.grad(partial(in_jax.plain_loss, model))
            ours, theirs = (temporary_bytes(f, model.weights(), model.data()) for f in gradients)
            sizes = (f"{size / 1e6:,.0f}" for size in (ours, theirs))
            rows.append([name, length, *sizes, f"{ours / theirs:.2f}"])
    style.table(["temporaries", "length", "jaxnet, MB", "jax.grad, MB", "ratio"], rows)
