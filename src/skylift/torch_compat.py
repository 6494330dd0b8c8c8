"""Every private or undocumented name of torch that Skylift uses, so that an upgrade breaks only this file.

tests/unit/test_compat.py exercises each one, and fails if another file uses such a name. Kernels are plain aliases, so
they cost nothing and torch.compile traces through them.
"""

import atexit
import copy
import ctypes
import inspect
import subprocess
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # sees every op below autograd

# Unlike the public attention functions, these backward kernels take the output and the log-sum-exp as arguments, which
# blockwise and ring attention need.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
varlen_flash_attention = torch.ops.aten._flash_attention_forward
varlen_flash_attention_backward = torch.ops.aten._flash_attention_backward
# These two are used only from torch 2.14 on.
cudnn_attention: Any = getattr(torch.ops.aten, "_cudnn_attention_forward", None)
cudnn_attention_backward: Any = getattr(torch.ops.aten, "_cudnn_attention_backward", None)

# torch 2.9 has only the private name, and 2.7 has neither.
grouped_mm: Any = getattr(nn.functional, "grouped_mm", None) or getattr(torch, "_grouped_mm", None)
scaled_grouped_mm: Any = getattr(torch, "_scaled_grouped_mm", None)
silu_backward = torch.ops.aten.silu_backward
foreach_div_ = torch._foreach_div_
# Whether the backward pass that is now running was started with `retain_graph=True`.
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph

ASYNC_TP_OPTION = "_micro_pipeline_tp"  # of Inductor

# The (module, name) pairs that the pickled index of a distributed checkpoint (DCP) refers to.
DCP_INDEX_GLOBALS = {
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


def is_older_than(*version: int) -> bool:
    return torch.__version__ < version  # type: ignore[operator]


def sum_in_reduce_scatter(module: Any) -> None:
    """Make an FSDP unit sum its gradients. torch 2.7's public way to do so works only with NCCL."""
    if group := module._get_fsdp_state()._fsdp_param_group:
        group.reduce_scatter_reduce_op = torch.distributed.ReduceOp.SUM


def onednn_pack_weight(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """Copy a linear layer's weight into the layout that oneDNN prefers for inputs of about `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` without autograd. `weight` is packed, or a dense matrix by rows or by columns."""
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")


def is_real_tensor(tensor: torch.Tensor) -> bool:
    """False for fake tensors, and for any other subclass that handles ops by itself."""
    return type(tensor) in (torch.Tensor, nn.Parameter)


def set_grad_scale(optimizer: Any, grad_scale: torch.Tensor | None, found_inf: torch.Tensor | None) -> None:
    """Make a fused optimizer divide gradients by `grad_scale`, and skip its step if `found_inf` is 1.

    This is how torch's GradScaler talks to fused optimizers. Both scalars stay on the device, so the host never waits.
    """
    optimizer.grad_scale, optimizer.found_inf = grad_scale, found_inf


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def version_counter(tensor: torch.Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


def fake_tensor_maker() -> Callable[[torch.Tensor], torch.Tensor]:
    """A function from a tensor to a fake one on the CPU, which has its shape and dtype and no memory.

    An op with a fake input gives fake results, and any other op runs as usual. Asking for a fake tensor's address
    raises an error, so that no third-party kernel is launched on one.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    return fake


def supported_compile_options(recompile_limit: int, inductor: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments for torch.compile, without those that this version of torch lacks."""
    from torch._inductor import list_options

    known = {"options": {name: value for name, value in inductor.items() if name in list_options()}}
    has_limit = "recompile_limit" in inspect.signature(torch.compile).parameters
    return known | ({"recompile_limit": recompile_limit} if has_limit else {})


def without_duck_shapes(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile takes two sizes that happen to be equal for the same one, and compiles again when they differ."""
    from torch.fx.experimental import _config

    def call(*args: Any, **kwargs: Any) -> Any:
        with _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return call


def child_modules(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of children. Unlike `named_children` it keeps duplicates and None, and can be changed."""
    return module._modules


def with_children(module: nn.Module, children: Mapping[str, nn.Module | None]) -> Any:
    """A shallow copy of `module` in which `children` replace those of the same names. The original is unchanged."""
    view = copy.copy(module)
    view._modules = {**module._modules, **children}
    return view


def with_replaced(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """`module` with `new` in place of its descendant `old`. Only the modules on the way there are copied, shallowly."""
    if module is old:
        return new
    if module is None or not any(inner is old for inner in module.modules()):
        return module
    return with_children(module, {name: with_replaced(child, old, new) for name, child in module._modules.items()})


def registered_parameter(module: nn.Module, name: str) -> Any:
    """The parameter `name`, even while a plain attribute of that name hides it."""
    return module._parameters[name]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@contextmanager
def memory_history(api: Any, snapshot: dict[str, Any]) -> Iterator[None]:
    """Record the allocations of `api` (torch.cuda or torch.npu), and add the allocator's snapshot to `snapshot`."""
    api.memory._record_memory_history(max_entries=100_000)
    try:
        yield
        snapshot |= api.memory._snapshot()
    finally:
        api.memory._record_memory_history(None)


def collectives_issued(group: Any) -> int:
    """How many collectives this rank has started on a process group. Not every backend counts them."""
    return group._get_sequence_number_for_group()


def enable_symmetric_memory(group: Any) -> None:
    """torch calls this deprecated, but Inductor still fuses only the collectives of the groups that it has seen."""
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        enable_symm_mem_for_group(group.group_name)


def group_backend(group: Any, device: torch.device) -> Any:
    """The back end through which a process group sends `device`'s tensors."""
    return group._get_backend(device)


FSDP_NEEDS_ONE_DTYPE = is_older_than(2, 9)  # for the frozen weights of a unit too
_kept_backends: list[Any] = []
atexit.register(_kept_backends.clear)


def destroy_process_group(group: Any = None) -> None:
    """torch 2.7 frees a group while it holds the GIL, and waits there for threads that may need it.

    Freeing a back end by itself releases the GIL, so the host's back ends are kept until the process ends.
    """
    if is_older_than(2, 9):
        _kept_backends.extend(_host_backends(group))
    torch.distributed.destroy_process_group(group)


def _host_backends(group: Any = None) -> list[Any]:
    groups, host = [group] if group else list(torch.distributed.distributed_c10d._world.pg_map), torch.device("cpu")
    return [group_backend(each, host) for each in groups if host in each._device_types]


def abort_process_groups() -> None:
    """Like `destroy_process_group`, but it cancels the collectives in flight and does not wait for them."""
    if is_older_than(2, 9):  # Its gloo cannot cancel them, and freeing a back end would wait. So none is ever freed.
        for backend in _host_backends():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    torch.distributed.distributed_c10d._abort_process_group()


class ElasticAgentHook:
    """A mixin to list before `LocalElasticAgent`, which has no public way to reach its workers or to stop them."""

    def poll_workers(self, workers: dict[int, subprocess.Popen], close: Callable[[int], None]) -> Any:
        """Return a `RunResult`, or None to leave that to torch. `close(signal)` ends the workers, which are by rank."""
        raise NotImplementedError

    def _monitor_workers(self, worker_group: Any) -> Any:
        context = self._pcontext  # type: ignore[attr-defined]
        workers = {x.global_rank: context.subprocess_handlers[x.local_rank].proc for x in worker_group.workers}
        return self.poll_workers(workers, context.close) or super()._monitor_workers(worker_group)  # type: ignore[misc]


class PipelineStageFixes:
    """A mixin to list before `torch.distributed.pipelining.PipelineStage`, whose internals it overrides."""

    device: torch.device
    has_backward: bool

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """These messages open the links between devices. gloo needs none, and torch 2.9 gives them the wrong dtype."""
        ops = [] if self.device.type == "cpu" else super()._get_init_p2p_neighbors_ops()  # type: ignore[misc]
        for op in ops:
            op.tensor = op.tensor.float().reshape(1)
        return ops

    # torch's V-shaped schedules pass a gradient between a rank's two stages even when there is no backward pass.
    def get_local_bwd_output(self, *args: Any, **kwargs: Any) -> Any:
        return super().get_local_bwd_output(*args, **kwargs) if self.has_backward else None  # type: ignore[misc]

    def set_local_bwd_input(self, *args: Any, **kwargs: Any) -> None:
        if self.has_backward:
            super().set_local_bwd_input(*args, **kwargs)  # type: ignore[misc]
