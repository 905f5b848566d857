import re

import pytest

from experiments import data, fashion


@pytest.mark.slow
@pytest.mark.skipif(not data.DEBIAN_FASHION.is_dir(), reason="needs dataset-fashion-mnist")
def test_beats_the_data_sets_own_mlp(capsys):
    fashion.main([])
    assert float(re.search(r"test +10,000 +([\d.]+)%", capsys.readouterr().out)[1]) > 88.33


@pytest.mark.parametrize(
    ("option", "message"), [("--epochs=0", "at least 1"), ("--folder=.", "holds neither")]
)
def test_a_bad_option_ends_with_a_message(capsys, monkeypatch, tmp_path, option, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as caught:
        fashion.main([option])
    assert caught.value.code
    assert message in capsys.readouterr().err
