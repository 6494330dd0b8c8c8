"""torch.compile and Triton as they are on a GPU, except that a kernel is built for sm_90 and then never started."""

import math
import re
from collections import Counter
from traceback import walk_stack
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import async_compile, config, output_code
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._subclasses import fake_tensor
from triton.backends.compiler import GPUTarget

from dry_run import fake_gpu, values
from dry_run.costs import size_of
from dry_run.timeline import TIMELINE, Launch

FORWARD_GRAPHS = Counter()  # how often each compiled graph of the blocks has run, outside a backward pass
OPTIONS = SimpleNamespace(build=True)
_NOT_BLOCKS = "skylift.ops.head", "skylift.optim"
_SHARED_BYTES = 227 * 2**10


def _check(name, binary):
    if binary.metadata.shared > _SHARED_BYTES:
        raise RuntimeError(f"{name} needs {binary.metadata.shared} bytes of shared memory, more than an H100 has")


class GeneratedKernel:
    """A Triton kernel that Inductor has written."""

    def __init__(self, name, source):
        self._name, self._accesses = name, Counter(re.findall(r"tl\.(load|store|atomic_\w+)\((\w+)", source))
        kernel = getattr(PyCodeCache.load(source), name)
        self._parameters = kernel.fn.arg_names
        if OPTIONS.build:  # of the block sizes that Inductor would time, only the first
            _check(name, kernel._precompile_config(kernel.configs[0]).kernel)

    def run(self, *args, **_):
        arguments = dict(zip(self._parameters, args, strict=False))
        points = math.prod(value for name, value in arguments.items() if re.fullmatch(r"([xyz]|r\d_)numel", name))
        if not any(name.endswith("xnumel") for name in arguments):  # a template, or several kernels joined in one
            moved = size_of(args)
        else:  # A kernel may touch only a part of a tensor, as a gather does.
            touched = ((arguments[x], count) for (_, x), count in self._accesses.items() if x in arguments)
            moved = sum(min(size_of(tensor), count * points * tensor.itemsize) for tensor, count in touched)
        for kind, name in self._accesses:
            if kind != "load" and name in arguments:
                values.forget(arguments[name])
        TIMELINE.launch(Launch(re.sub(r"_\d+$", "", self._name), moved))


def _count_graphs():
    call = output_code.CompiledFxGraph.__call__

    def counted(graph, inputs):
        callers = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(None))
        if torch._C._current_graph_task_id() < 0 and not any(name.startswith(_NOT_BLOCKS) for name in callers):
            FORWARD_GRAPHS[graph.cache_key] += 1
        return call(graph, inputs)

    output_code.CompiledFxGraph.__call__ = counted


def install():
    target = GPUTarget("cuda", 90, 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    triton_helpers.set_driver_to_gpu = fake_tensor.init_gpu_context = lambda *_: None
    fake_tensor.FakeTensorMode.avoid_device_init = False
    fake_tensor.FakeTensorMode.may_turn_const = lambda *_: False  # It would compute with constants on the device.
    for name in ("current_device", "set_device", "device_count", "get_device_properties", "is_bf16_supported"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    torch._C._dynamo.guards._empty_strided_cuda = fake_gpu.empty_strided
    async_compile.AsyncCompile.triton = lambda _, name, source, **__: GeneratedKernel(name, source)
    # These passes run kernels while they compile, or launch them by another way.
    config.shape_padding = config.joint_graph_constant_folding = config.use_static_cuda_launcher = False
    config.bundle_triton_into_fx_graph_cache = config.autotune_local_cache = False
    config.compile_threads = 1
    _count_graphs()
