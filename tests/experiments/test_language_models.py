import math
import sys
from itertools import islice

import jax
import numpy as np
import pytest

import jaxnet as jn
from experiments import shakespeare, style
from experiments.gpt import continued


def test_the_validation_windows_ask_for_every_character_once():
    x, labels, weights = shakespeare.windows(np.arange(150), 64)
    assert x.shape == (3, 64)
    assert (x[weights].tolist(), labels[weights].tolist()) == ([*range(149)], [*range(1, 150)])


def test_a_continuation_slides_its_window():
    successor = {"w": np.roll(np.eye(5, dtype="float32"), 1, 1)}
    tokens = continued(jn.Embedding(5, 5), successor, [0, 1], 3, 0, jax.random.key(0))
    assert list(islice(tokens, 5)) == [2, 3, 4, 0, 1]


def test_a_byte_order_mark_and_windows_line_ends_are_not_characters(tmp_path):
    (tmp_path / "text").write_bytes("é b\r\n".encode("utf-8-sig") + b"ab\r\n" * 50)
    assert shakespeare.read(tmp_path / "text", 64) == "é b\n" + "ab\n" * 50


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"short", "5 characters"), (b"a" * 200, "of 1 kinds"), (b"\xe9t\xe9" * 99, "can't decode")],
)
def test_an_unusable_text_gets_a_message(content, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["shakespeare", "--text", str(tmp_path / "text")])
    with pytest.raises(SystemExit, match="1"):
        shakespeare.main()
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("recipe", shakespeare.RECIPES)
def test_the_loss_falls_to_the_entropy_of_the_text(recipe, tmp_path, monkeypatch, capsys):
    """Every other character is one of four at random, and is followed by its capital."""
    letters = np.random.default_rng(0).choice(list("abcd"), 20_000)
    (tmp_path / "text").write_text("".join(c + c.upper() for c in letters))
    monkeypatch.setattr(style, "FIGURES", tmp_path)
    small = shakespeare.RECIPES[recipe]._replace(layers=2, heads=4, width=128, length=64, batch=12)
    monkeypatch.setitem(shakespeare.RECIPES, recipe, small)
    options = "--text", str(tmp_path / "text"), "--steps", "200", "--recipe", recipe
    monkeypatch.setattr(sys, "argv", ["_", *options])
    shakespeare.main()
    words, _, loss = capsys.readouterr().out.splitlines()[-1].rpartition(" ")
    assert (words, float(loss)) == ("validation loss", pytest.approx(math.log(4) / 2, abs=0.03))
    assert (tmp_path / "own_text.png").exists()


@pytest.mark.ci
def test_a_small_gpt2_matches_transformers():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    from experiments import gpt2

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    gaps = gpt2.gaps(model, np.random.default_rng(0).integers(11, size=(2, 6)))
    assert len(gaps) == 2 + len(list(model.parameters()))
    assert max(gaps.values()) < gpt2.TOLERANCE
    config.activation_function = "relu"
    with pytest.raises(ValueError, match="activation_function is 'relu'"):
        gpt2.network(config)
