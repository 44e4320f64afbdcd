"""What is assumed of each private name of PyTorch, and that one file holds them all."""

import ast
import ctypes
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from srforge import torch_internals as internals


def optimizer_of(*parameters, **options):
    return torch.optim.AdamW(parameters or [nn.Parameter(torch.ones(1))], **options)


def private_uses(source, foreign=()):
    """The private names under `torch`, and the attributes among `foreign`, in some source."""
    nodes = list(ast.walk(ast.parse(source)))
    roots, paths, attributes = set(), [], []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
            if next(filter(None, path)) == "torch":
                roots.add(alias.asname or alias.name.partition(".")[0])
                paths += path
    for node in nodes:
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node).split(".")
            paths += path if path[0] in roots and "".join(path).isidentifier() else ()
            attributes += [node.attr] if path != ["self", node.attr] else ()
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            attributes += [each.value for each in node.args[1:2] if isinstance(each, ast.Constant)]
    found = [*paths, *(name for name in attributes if name in foreign)]
    return {name for name in found if name.startswith("_") and not name.endswith("__")}


def test_no_other_file_uses_a_private_name():
    optimizer = optimizer_of()
    sequence = lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer)], [])
    owners = (nn.Module(), nn.Module().state_dict(), torch.ones(1), optimizer, sequence)
    foreign = {name for owner in owners for name in dir(owner)}
    home = Path(internals.__file__)
    found = {path: private_uses(path.read_text(), foreign) for path in home.parent.rglob("*.py")}
    assert found.pop(home) >= {"_C", "_current_level", "_backward_hooks", "_milestones", "_apply"}
    assert {path: names for path, names in found.items() if names} == {}
    assert private_uses("from torch.utils._pytree import tree_map") == {"_pytree"}


def test_autocast_is_seen():
    assert not internals.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert internals.is_any_autocast_enabled()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_tracing_and_transforms_are_seen():
    def flags(x):
        return x + torch.tensor([internals.is_traced(), internals.is_traced_or_transformed()])

    zeros = torch.zeros(2)
    assert flags(zeros).tolist() == [0, 0]
    if hasattr(torch.jit, "trace"):  # Gone in torch 2.16.
        assert torch.jit.trace(flags, zeros, check_trace=False)(zeros).tolist() == [1, 1]
    assert torch.func.vmap(flags)(zeros[None]).tolist() == [[0, 1]]
    with forward_ad.dual_level():
        assert flags(zeros).tolist() == [0, 1]
    assert torch.func.vmap(lambda x: x + internals.is_in_func_transform())(zeros).all()
    assert not internals.is_in_func_transform()


def test_the_compiler_follows_what_metrics_call_and_is_undone():
    class Flags(nn.Module):
        def forward(self, x):
            off = internals.is_any_autocast_enabled() or internals.is_in_func_transform()
            return x + internals.is_traced_or_transformed() + 2 * off

    module = Flags()
    module.compile = lambda: nn.Module.compile(module, backend="eager", fullgraph=True)
    with internals.compiled(module):
        assert module(torch.zeros(())) == 1
    assert module(torch.zeros(())) == 0


def test_precision_flags_are_those_of_torch_backends():
    before = torch.backends.mkldnn.conv.fp32_precision
    internals.set_fp32_precision("mkldnn", "conv", "bf16")
    seen = torch.backends.mkldnn.conv.fp32_precision, internals.get_fp32_precision("mkldnn", "conv")
    internals.set_fp32_precision("mkldnn", "conv", before)
    assert seen == ("bf16", "bf16")
    with torch.backends.cudnn.flags(allow_tf32=True):
        internals.set_cudnn_allow_tf32(False)
        assert not torch.backends.cudnn.allow_tf32


def test_lists_of_tensors_are_changed_in_place():
    tensors = [torch.zeros(1), torch.zeros(1)]
    internals.foreach_copy_(tensors, [torch.tensor([4.0]), torch.tensor([8.0])])
    internals.foreach_lerp_(tensors, [torch.zeros(1)] * 2, 0.25)
    assert torch.cat(tensors).tolist() == [3, 6]


@pytest.mark.parametrize(("value", "flagged", "after"), [(8.0, 0, 12), (torch.inf, 1, 2)])
def test_the_loss_scale_grows_and_backs_off(value, flagged, after):
    gradient, flag, scale = torch.tensor([2.0, value]), torch.zeros(()), torch.tensor(4.0)
    internals.check_finite_and_unscale_([gradient], flag, 1 / scale)
    internals.update_loss_scale_(scale, torch.zeros((), dtype=torch.int32), flag, 3.0, 0.5, 1)
    assert (gradient[0], flag, scale) == (0.5, flagged, after)


def test_a_fused_optimizer_skips_a_flagged_step():
    weight = nn.Parameter(torch.ones(1))
    optimizer, weight.grad = optimizer_of(weight, fused=True), torch.ones(1)
    internals.step_unless(optimizer, torch.ones(()))
    assert weight == 1 and optimizer.state[weight]["step"] == 0
    optimizer.step()
    assert weight < 1


def test_the_native_library_loads():
    ctypes.CDLL(internals.NATIVE_LIBRARY)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream(0)):
        assert internals.current_stream(0) == stream.cuda_stream


def test_an_aborted_group_is_gone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    internals.abort_process_group()
    assert not dist.is_initialized()


def test_registered_hooks_are_found():
    weight, optimizer = nn.Parameter(torch.ones(1)), optimizer_of()
    assert internals.registered_hooks(weight) == internals.registered_hooks(optimizer) == []
    weight.register_hook(abs)
    optimizer.register_step_pre_hook(min)
    optimizer.register_step_post_hook(max)
    assert internals.registered_hooks(weight) == [abs]
    assert internals.registered_hooks(optimizer) == [min, max]


def test_members_of_schedulers_come_with_their_starts():
    optimizer = optimizer_of()
    first, second = members = [lr_scheduler.LinearLR(optimizer) for _ in range(2)]
    sequence = lr_scheduler.SequentialLR(optimizer, members, [7])
    assert internals.scheduler_members(sequence) == [(first, 0), (second, 7)]
    chain = lr_scheduler.ChainedScheduler(members)
    assert internals.scheduler_members(chain) == [(first, 0), (second, 0)]
    assert internals.scheduler_members(first) == []


def test_a_copied_state_keeps_the_versions_of_its_layers():
    norm = nn.BatchNorm1d(1)
    copy = OrderedDict(state := norm.state_dict())
    del copy["num_batches_tracked"]  # Only the first version of this layer may lack it.
    norm.load_state_dict(copy)
    internals.copy_layer_versions(state, copy)
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(copy)


def test_the_graph_shows_which_parameters_a_gradient_reaches():
    used, unused, x = (nn.Parameter(torch.ones(1)) for _ in range(3))
    assert internals.gradient_reaches((x * used).sum(), [unused, used])
    assert not internals.gradient_reaches((x * used.detach()).sum(), [unused, used])
    assert internals.gradient_reaches(checkpoint(used.mul, x, use_reentrant=True), [used])


def test_a_transparent_wrapper_shares_names_weights_and_modes():
    inner, wrapper = nn.BatchNorm1d(1), internals.TransparentWrapper()
    wrapper.wrap(inner)
    assert dict(wrapper.named_parameters()).keys() == {"weight", "bias"}
    wrapper.double().eval().load_state_dict(wrapper.state_dict() | {"bias": torch.ones(1)})
    assert (inner.bias, inner.running_var.dtype, inner.training) == (1, torch.float64, False)
