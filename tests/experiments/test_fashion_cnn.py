import re

import numpy as np
import pytest

from experiments import data, fashion_cnn


def test_augmentation_only_moves_and_mirrors():
    images = np.zeros((400, 9, 9, 1), "float32")
    images[:, 4, 2] = 1
    found = np.argwhere(fashion_cnn.augmented(images, np.random.default_rng(0)))
    assert found[:, 0].tolist() == list(range(400))
    assert set(found[:, 1]) == {3, 4, 5}
    assert set(found[:, 2]) == {1, 2, 3, 5, 6, 7}


@pytest.mark.slow
@pytest.mark.skipif(not data.DEBIAN_FASHION.is_dir(), reason="needs dataset-fashion-mnist")
def test_one_epoch_learns_without_a_look_at_the_test_images(capsys):
    fashion_cnn.main(["--epochs=1", "--no-test"])
    printed = capsys.readouterr().out
    assert float(re.search(r"validation accuracy ([\d.]+)%", printed)[1]) > 85
    assert "Test" not in printed
