import re

import pytest

from experiments import demo


@pytest.mark.ci
def test_reports_the_gradients_then_reaches_96_percent_three_times(capsys):
    demo.main()
    report, results = capsys.readouterr().out.split("Training on")
    # The layers have 3, 1 and 3, the loss 1, and the penalty and the whole objective 4 each.
    assert "ok: 16 gradients of 6 rules are right" in report
    accuracies = [float(found) for found in re.findall(r"([\d.]+)%", results)]
    assert len(accuracies) == 3
    assert min(accuracies) >= 96
