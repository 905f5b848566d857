import re

import pytest

from experiments import demo


@pytest.mark.ci
def test_reports_the_gradients_then_reaches_96_percent_three_times(capsys):
    demo.main()
    report, results = capsys.readouterr().out.split("Training on")
    assert all(name in report for name in ("dense_0", "relu_0", "dense_1"))
    accuracies = [float(found) for found in re.findall(r"([\d.]+)%", results)]
    assert len(accuracies) == 3
    assert min(accuracies) >= 96
