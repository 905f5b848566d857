"""Load GPT-2 into a jaxnet network, hold its hand gradients to PyTorch's, and continue a prompt."""

import argparse
from collections.abc import Callable
from itertools import islice
from typing import Any

import jax
import numpy as np
import torch
import transformers
from jax.tree_util import keystr

import jaxnet as jn
from experiments import style
from experiments.gpt import as_text, continued, gpt

TOLERANCE = 1e-4
"""The largest gap allowed, as a share of the largest entry of the same array."""

PROMPT = "To train a neural network by hand, first derive the gradient of each layer. Then"

SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "n_inner": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
"""What a model's configuration must say for `network` to compute the same function."""


def network(config: Any) -> jn.Layer:
    """The jaxnet network for a `transformers` configuration."""
    for name, expected in SETTINGS.items():
        if (found := getattr(config, name, None)) != expected:
            raise ValueError(f"the model's {name} is {found!r}, expected {expected!r} as in GPT-2")
    sizes = config.vocab_size, config.n_positions, config.n_embd, config.n_layer, config.n_head
    return gpt(*sizes, approximate_gelu=True)


def as_params(model: Any, read: Callable[[Any], Any]) -> Any:
    """What `read` gives for each of the model's parameters, laid out as those of `network`."""

    def array(parameter: Any) -> np.ndarray:
        return np.asarray(read(parameter).detach().numpy())

    def dense(layer: Any) -> dict[str, np.ndarray]:  # GPT-2 stores (in, out), as jaxnet does
        return {"w": array(layer.weight), "b": array(layer.bias)}

    def norm(layer: Any) -> dict[str, np.ndarray]:
        return {"scale": array(layer.weight), "bias": array(layer.bias)}

    body = model.transformer
    blocks = {
        f"block_{i}": {
            "mix": {
                "norm": norm(block.ln_1),
                "attention": {"qkv": dense(block.attn.c_attn), "out": dense(block.attn.c_proj)},
            },
            "mlp": {
                "norm": norm(block.ln_2),
                "up": dense(block.mlp.c_fc),
                "down": dense(block.mlp.c_proj),
            },
        }
        for i, block in enumerate(body.h)
    }
    tables = {"tokens": {"w": array(body.wte.weight)}, "places": {"w": array(body.wpe.weight)}}
    return tables | blocks | {"norm": norm(body.ln_f)}


def gaps(model: Any, tokens: np.ndarray) -> dict[str, float]:
    """How far the logits, the loss and each hand gradient lie from the model's own.

    jaxnet runs in float32. The model runs in float64, so that its own rounding is not counted.
    Given `labels`, it would take the loss in float32, which alone moves some gradients by 5e-4.
    """
    ids = torch.tensor(tokens)
    logits = model.eval().double()(ids).logits
    their_loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:])
    model.zero_grad()
    their_loss.backward()
    expected = {
        "logits": logits.detach().numpy(),
        "loss": their_loss.item(),
        "gradient": as_params(model, lambda parameter: parameter.grad),
    }

    objective = jn.Objective(network(model.config), jn.SoftmaxCrossEntropy())
    params = jax.device_put(as_params(model, torch.Tensor.float))
    has_next = np.ones(tokens.shape, bool)
    has_next[:, -1] = False
    batch = tokens, np.roll(tokens, -1, 1), has_next
    with jax.default_matmul_precision("highest"):
        loss, gradient = jax.jit(objective.value_and_grad)(params, batch)
        got = {"logits": jax.jit(objective.net)(params, tokens), "loss": loss, "gradient": gradient}
    found = jax.tree.map(
        lambda a, b: np.abs(np.asarray(a) - b).max() / np.abs(b).max(), got, expected
    )
    return {
        keystr(path, simple=True, separator="/"): float(gap)
        for path, gap in jax.tree.leaves_with_path(found)
    }


def main() -> None:
    """Compare, and exit with an error if any gap is above `TOLERANCE`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default=PROMPT, help="default: %(default)r")
    parser.add_argument("--tokens", type=int, default=30, help="how many to add; default: 30")
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="0 takes the likeliest token"
    )
    options = parser.parse_args()
    if options.tokens < 0 or not options.temperature >= 0:
        parser.error("expected --tokens and --temperature of at least 0")
    try:
        net = network(config := transformers.AutoConfig.from_pretrained(options.model))
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: could not load {options.model!r}: {as_text(str(error))}\n")
    if not (prompt := tokenizer(options.prompt).input_ids):
        parser.error("--prompt is empty, expected some text")

    found = gaps(model, np.array([tokenizer(PROMPT).input_ids]))
    leaves = [name for name in found if name.startswith("gradient")]
    shown = ["logits", "loss", *sorted(leaves, key=found.__getitem__, reverse=True)[:3]]
    style.table(["beside transformers", "gap / largest entry"], ([n, found[n]] for n in shown))
    if beyond := [name for name, gap in found.items() if not gap <= TOLERANCE]:
        parser.exit(1, f"error: the gap is above {TOLERANCE:g} for {', '.join(beyond)}\n")
    print(f"The logits, the loss and all {len(leaves)} hand gradients match to {TOLERANCE:g}.\n")

    params = jax.device_put(as_params(model, torch.Tensor.float))
    length = min(len(prompt) + options.tokens, config.n_positions)
    more = continued(net, params, prompt, length, options.temperature, jax.random.key(0))
    print(as_text(tokenizer.decode([*prompt, *islice(more, options.tokens)])))


if __name__ == "__main__":
    main()
