import jax
import numpy as np

import jaxnet as jn

X = jax.ShapeDtypeStruct((2, 4, 4, 1), np.float32)
NET = jn.chain(
    jn.Conv(100, 3),
    jn.Residual(jn.chain(jn.BatchNorm(), jn.Dropout(0.1))),
    jn.Flatten(),
    ("<b>", jn.Dense(3, bias=False)),
)


def test_lists_shapes_and_counts():
    assert str(jn.summary(NET, X)).splitlines() == [
        "layer                    kind       output          parameters",
        "conv_0                   Conv       (2, 4, 4, 100)       1,000",
        "residual_0               Residual   (2, 4, 4, 100)           0",
        "residual_0/batch_norm_0  BatchNorm  (2, 4, 4, 100)         200",
        "residual_0/dropout_0     Dropout    (2, 4, 4, 100)           0",
        "flatten_0                Flatten    (2, 1600)                0",
        "<b>                      Dense      (2, 3)               4,800",
        "total                                                    6,000",
    ]


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    assert "<tr><td>&lt;b&gt;</td><td>Dense</td>" in jn.summary(NET, X)._repr_html_()


def test_a_tied_parameter_counts_once_and_a_lone_layer_goes_by_its_kind():
    tied = jn.tie(jn.chain(jn.Dense(3), jn.Dense(1)), "dense_1/w", to="dense_0/w", transpose=True)
    assert [row.parameters for row in jn.summary(tied, X).rows] == [6, 1]
    assert jn.summary(jn.Dense(3), X).rows == (("dense", "Dense", (2, 4, 4, 3), 6),)


def test_print_shows_a_line_for_each_layer():
    assert str(NET).splitlines() == [
        "Chain()",
        "  conv_0: Conv(features=100, kernel=(3, 3))",
        "  residual_0: Residual()",
        "    batch_norm_0: BatchNorm()",
        "    dropout_0: Dropout(rate=0.1)",
        "  flatten_0: Flatten()",
        "  <b>: Dense(features=3, bias=False)",
    ]
