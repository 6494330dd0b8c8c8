"""Huawei's torch_npu, with the double's maths in place of CANN's kernels. `make test-npu-wheel` loads this first.

The wheel parses every call against its schema, records it with its own derivative formula, and picks the backward op
and that op's arguments. Only then does the double compute, on the CPU. The wheel's meta kernel must accept the same
call, and predict the shape and type of what the double returns.
"""

import inspect
import sys
from functools import partial, wraps
from types import SimpleNamespace

import torch
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map_only

from doubles import npu_double

# transformers imports torchao wherever it finds it, and the environment's torchao needs a newer torch than 2.7.1.
sys.modules["torchao"] = None
# These would start the device: activation checkpointing asks about bf16, and some meta kernels about the chip.
torch.utils.checkpoint.DefaultDeviceType.set_device_type("cpu")
torch_npu.npu._lazy_init = lambda: None
torch_npu.npu.get_device_name = wraps(torch_npu.npu.get_device_name)(lambda *_: npu_double.chip)

_KERNELS = torch.library.Library("npu", "IMPL")
_DERIVATIVE = torch._C.DispatchKey.AutogradPrivateUse1
# How many results to compare, where not all. The rest of attention's are unused, and releases disagree on the type of a
# norm's weight gradient.
_PREDICTED = {"npu_fusion_attention": 3, "npu_fusion_attention_grad": 3, "npu_rms_norm_backward": 1}
# In this release two meta kernels lag behind the C++ ones: attention's has the wrong shape for softmax statistics in
# TND, and the grouped matmul's refuses groups along the inner dim, which GroupedMatmulKernelNpuOpApi.cpp takes.
IS_OLDEST = torch_npu.__version__ == "2.7.1"
_PREDICTED |= {"npu_fusion_attention": 1} if IS_OLDEST else {}
_TYPES = {getattr(torch_npu, "float8_e8m0fnu", None): npu_double.float8_e8m0fnu}
_TYPES |= {15: torch.bfloat16, 24: torch.float8_e4m3fn}  # Some schemas take a dtype as its number in c10::ScalarType.


def _compute(op, *args, **kwargs):
    schema, name = op._schema, op._schema.name.removeprefix("npu::")
    maths = getattr(npu_double, name)
    given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
    required = [given.pop(x.name) for x in schema.arguments if not x.has_default_value()]
    defaults = {x.name: x.default_value for x in schema.arguments}
    # The double raises for any argument that it does not know and that is not at the schema's default.
    options = {key: x for key, x in given.items() if torch.is_tensor(x) or x != defaults[key]}
    options |= {key: _TYPES[x] for key, x in options.items() if key.endswith(("dtype", "dst_type"))}
    with torch.no_grad():
        results = maths(*required, **options)
    if len(schema.returns) > 1:
        results = results[: len(schema.returns)]  # An older wheel has no gradient for sinks.
    if IS_OLDEST and options.get("group_type") == 2:
        return results
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda x: x.detach().to("meta"), (args, kwargs))
    pairs = zip(tree_leaves(results), tree_leaves(op(*meta_args, **meta_kwargs)), strict=True)
    for ours, theirs in list(pairs)[: _PREDICTED.get(name)]:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (name, ours.shape, ours.dtype, theirs)
    return results


for _name in dir(npu_double):
    if _name.lstrip("_").startswith("npu_") and hasattr(torch.ops.npu, _name):
        _op = getattr(torch.ops.npu, _name).default
        _KERNELS.impl(_name, partial(_compute, _op), "CPU")
        if _op.has_kernel_for_dispatch_key(_DERIVATIVE):
            _KERNELS.impl(_name, partial(_op._op_dk, _DERIVATIVE), "AutogradCPU")


def _with_signature(name, stand_in):
    """The double's answer to a question about the device, if torch_npu's own function would take the call."""
    signature = inspect.signature(getattr(torch_npu.npu, name))

    def call(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return call


# What Skylift gets for torch_npu. torch and transformers see the wheel itself, which finds no device.
library = SimpleNamespace(**vars(torch_npu))
library.npu = SimpleNamespace(**{name: _with_signature(name, x) for name, x in vars(npu_double.npu).items()})
