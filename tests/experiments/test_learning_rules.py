import re

import pytest

from experiments import style
from experiments.questions import learning_rules


@pytest.mark.slow
def test_two_of_the_rules_learn_and_the_guided_one_does_not(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(style, "FIGURES", tmp_path)
    learning_rules.main()
    *learners, guided = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert len(learners) == 3
    assert min(learners) > 90
    assert guided < 50
    assert (tmp_path / "learning_rules.png").exists()
