"""A dispatch mode that runs no op on the device. It makes results of the right shapes, and puts the cost on record."""

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from dry_run import collectives, costs, fake_gpu, values
from dry_run.costs import tensors_in
from dry_run.timeline import TIMELINE, Launch

aten = torch.ops.aten
_ONLY_METADATA = {aten._unsafe_view.default, aten.is_same_size.default, aten.is_pinned.default}
# These wait for the device inside their kernels' C++.
_WAIT_INSIDE = {"bincount", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive"}


class Tracer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._shapes, self._results = FakeTensorMode(allow_fallback_kernels=False), {}

    @classmethod
    def ignore_compile_internals(cls):
        """Let torch.compile work as usual, and see the calls that its generated code makes."""
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out a shape.
            return op(*args, **(kwargs or {}))
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # A subclass such as DTensor first turns this into ops on plain tensors.
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd") and op not in _ONLY_METADATA:
            with self:  # Within a custom op, autograd is not there to take these apart.
                return op.decompose(*args, **kwargs)
        if op.is_view or op in _ONLY_METADATA or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op is aten._pin_memory.default:
            return args[0].clone()
        arguments = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        if op.namespace == "c10d":
            return collectives.run_c10d(op, arguments)
        target = getattr(kwargs.get("device"), "type", None)
        if target != "cuda" and not any(x.is_cuda for x in tensors_in(arguments)):
            return op(*args, **kwargs)
        if op.namespace in ("skylift", "fsdp"):
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        if op is aten._local_scalar_dense.default:
            return self._to_host(args[0], torch.empty((), dtype=args[0].dtype), False).item()
        if op is aten._to_copy.default and target == "cpu":
            host = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            return self._to_host(args[0], host, kwargs.get("non_blocking"))
        if op is aten.copy_.default and args[0].is_cpu:
            return self._to_host(args[1], args[0], arguments.get("non_blocking"))
        if op.overloadpacket.__name__ == "wait_tensor":
            return collectives.wait_tensor(args[0])
        if op.overloadpacket.__name__ == "_wrap_tensor_autograd":
            return args[0].view_as(args[0])
        result = self._allocated(op, args, kwargs)
        self._follow_values(op, args, kwargs, arguments, result)
        self._record(op, arguments, result)
        return result

    def _record(self, op, arguments, result):
        name = op.overloadpacket.__name__
        source = arguments["src" if name == "copy_" else "self"] if name in ("copy_", "_to_copy") else None
        if op.namespace == "_c10d_functional":
            collectives.start_functional(op, arguments, result)
        elif collectives.is_fused(op):
            collectives.run_fused(op, arguments, result)
        elif source is not None and source.is_cpu:
            TIMELINE.launch(Launch("copy to device", source.nbytes, link="to device"))
            if not arguments.get("non_blocking"):
                TIMELINE.sync()
        elif launch := costs.launch_of(op, arguments, result):
            TIMELINE.launch(launch)
            indices = tensors_in(arguments.get("indices")) if name.startswith("index") else []
            if name in _WAIT_INSIDE or any(x.is_cpu or x.dtype == torch.bool for x in indices):
                TIMELINE.sync()

    def _to_host(self, tensor, host, non_blocking):
        """What is not known reads as zero."""
        TIMELINE.launch(Launch("copy to host", tensor.nbytes, link="to host"))
        if not non_blocking:
            TIMELINE.sync()
        if (value := values.known(tensor)) is not None:
            return host.copy_(value)
        return host.zero_() if host.nbytes < 2**20 else host  # Offloaded tensors stay untouched, and so take no memory.

    def _allocated(self, op, args, kwargs):
        """The op's result. Fake tensors give its shapes, and raise the errors that the real op would."""
        if op is aten._scaled_mm.out:  # Only its functional form has a meta kernel.
            self._allocated(aten._scaled_mm.default, args, {name: x for name, x in kwargs.items() if name != "out"})
            return kwargs["out"]
        leaves, structure = tree_flatten((args, kwargs))
        key = op, structure, *(_layout(x) if isinstance(x, torch.Tensor) else (type(x), x) for x in leaves)
        if key not in self._results:
            self._results[key] = self._infer(op, leaves, structure)
        results, structure = self._results[key]
        return tree_unflatten([make(leaves) for make in results], structure)

    def _infer(self, op, leaves, structure):
        with self._shapes:
            fakes = [_empty(*_layout(x)) if isinstance(x, torch.Tensor) else x for x in leaves]
            args, kwargs = tree_unflatten(fakes, structure)
            try:
                results, structure = tree_flatten(op(*args, **kwargs))
            except DynamicOutputShapeException:
                raise RuntimeError(f"the host would wait for the device to size the result of {op}") from None

        def maker(result):
            if not isinstance(result, torch.Tensor):
                return lambda _: result
            for index, fake in enumerate(fakes):
                if fake is result:
                    return lambda inputs: inputs[index]
            *layout, device = _layout(result)
            return lambda _: fake_gpu.empty_strided(*layout) if device.type == "cuda" else _empty(*layout, device)

        return list(map(maker, results)), structure

    def _follow_values(self, op, args, kwargs, arguments, result):
        """Do the op on the host too, if it is small integer work on known values."""
        mutated = [arguments.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        outputs, name = tensors_in(mutated or result), op.overloadpacket.__name__
        inputs = [args[1]] if name == "copy_" else tensors_in(arguments)
        computable = op.namespace == "aten" and "empty" not in name and torch.Tag.nondeterministic_seeded not in op.tags
        if not (computable and all(map(values.can_keep, outputs)) and all(values.known(x) is not None for x in inputs)):
            for tensor in tensors_in(mutated):
                values.forget(tensor)
        elif name == "copy_":
            values.keep(args[0], values.known(args[1]))
        else:
            args, kwargs = tree_map_only(torch.Tensor, values.known, (args, kwargs))
            on_host = op(*args, **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs))
            for tensor, value in zip([] if mutated else outputs, tensors_in(on_host), strict=False):
                values.keep(tensor, value)


def _layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _empty(size, stride, dtype, device):
    return torch.empty_strided(size, stride, dtype=dtype, device=device)
