import importlib.util

import pytest

import jaxnet as jn
from experiments.checkers.programs import CULPRIT, PROGRAMS, blamed

IN_CI = ("gaussian_process", "guarded_network", "recurrent_network")


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(p, id=p.name, marks=pytest.mark.ci if p.name in IN_CI else pytest.mark.slow)
        for p in PROGRAMS
    ],
)
def test_audit_passes_the_sound_form_and_blames_the_fault_on_its_own_rule(program):
    if not importlib.util.find_spec(program.library.partition(".")[0]):
        pytest.skip("it needs the bench extra")
    f, args = program.build(faulty=False)
    assert jn.audit(f, *args)
    f, args = program.build(faulty=True)
    assert blamed(jn.audit(f, *args, raises=False)) == {CULPRIT}
