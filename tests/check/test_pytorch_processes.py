"""A program that spans several ranks is refused, and works afterwards."""

import pytest

import jaxnet as jn
from tests.check.torch_rules import leaf, rule, torch

nn, distributed = torch.nn, torch.distributed
pytestmark = pytest.mark.ci


@pytest.fixture(autouse=True)
def first_of_two_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    distributed.destroy_process_group()


def summed(x):
    distributed.all_reduce(x := x.clone())
    return x


@pytest.mark.parametrize("check", [jn.check_vjp, jn.audit, jn.search, jn.check_finite])
@pytest.mark.parametrize("passes", [(summed, torch.clone), (torch.clone, summed)])
def test_a_collective_in_either_pass_is_refused(check, passes):
    f = rule(lambda ctx, x: passes[0](x), lambda ctx, dy: passes[1](dy))
    with pytest.raises(TypeError, match=r"collective allreduce.*rank"):
        check(f, leaf(2))
    with pytest.raises(TypeError, match="collective"):
        jn.check_rule(passes[0], lambda dy, x: passes[1](dy), leaf(2))


def test_sharded_tensors_and_models_are_refused():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    spread, model = (
        DTensor.from_local(leaf(2).detach(), mesh),
        fully_shard(nn.Linear(2, 2), mesh=mesh),
    )
    for f, x in (torch.sin, spread), (lambda x: (spread, x), leaf(2)), (model, leaf(2)):
        with pytest.raises(TypeError, match=r"holds a (DTensor|FSDPModule)"):
            jn.check_vjp(f, x)


def test_data_parallel_training_goes_on_after_a_check_of_its_module():
    model, buckets = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), []

    def note(_, bucket):
        buckets.append(future := torch.futures.Future())
        future.set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, note)
    with pytest.raises(TypeError, match=r"check its \.module"):
        jn.check_vjp(model, leaf(2))
    assert jn.check_vjp(model.module, leaf(2))
    model(leaf(2)).sum().backward()
    assert len(buckets) == 1
