"""The private names of torch, transformers and peft: each still does what we rely on, and only two files use any.

Each test's name has the name that it is about, so after an upgrade the list of failures says what has moved.
"""

import ast
import importlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.pipelining import PipelineStage

import harness
import skylift

PACKAGE = Path(skylift.__file__).parent
COMPAT_FILES = {"torch_compat.py", "models/hf_compat.py"}


@pytest.fixture
def torch_compat():
    """Imported here, so that a name that has moved fails tests and not their collection."""
    return importlib.import_module("skylift.torch_compat")


@pytest.fixture
def hf_compat():
    return importlib.import_module("skylift.models.hf_compat")


# The scan

# Documented modules below the top level. Any other module of these two libraries is undocumented.
PUBLIC_MODULES = {"transformers", "peft", "transformers.utils"}
STANDARD_LIBRARY = {"_exit", "_current_frames", "_replace", "_asdict", "_fields", "_make"}
TORCH_ATTRIBUTES = {*dir(nn.Module()), *dir(torch.Tensor)}  # foreign even if some class of ours has the same name
UNDERSCORE_FREE = {"grad_scale", "found_inf"}  # set on an optimizer: the protocol of torch's fused ones


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.strip("_")


def is_own(node):
    return ast.unparse(node) in ("self", "cls")


def defined_names(tree):
    """The functions, class attributes and `self` attributes that a file defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node.value):
            yield node.attr


def private_uses(source, ours):
    """(line, name) for each foreign private name. `ours` counts each name's definitions in Skylift."""
    tree = ast.parse(source)
    own = set(defined_names(tree)) | STANDARD_LIBRARY
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            foreign = node.attr not in own and (node.attr not in ours or node.attr in TORCH_ATTRIBUTES)
            foreign |= ast.unparse(node.value).startswith(("torch", "transformers.", "peft."))
            # A method of a base class is foreign if Skylift defines it nowhere but in this override.
            foreign |= ast.unparse(node.value) == "super()" and ours[node.attr] <= (node.attr in own)
            protocol = node.attr in UNDERSCORE_FREE and isinstance(node.ctx, ast.Store)
            if protocol or (is_private(node.attr) and foreign):
                yield node.lineno, node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = getattr(node, "module", None) or alias.name
                library, path = module.partition(".")[0], [*module.split("."), alias.name]
                if library in ("torch", "transformers", "peft") and any(map(is_private, path)):
                    yield node.lineno, alias.name
                elif library in ("transformers", "peft") and module not in PUBLIC_MODULES:
                    yield node.lineno, module
                elif module == "transformers" and alias.name != module and alias.name.islower():
                    yield node.lineno, alias.name  # a submodule
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name) and name not in own:
                yield node.lineno, name
        elif isinstance(node, ast.Tuple) and len(node.elts) == 2:  # a global that a pickle may refer to
            module, name = (getattr(x, "value", None) for x in node.elts)
            if isinstance(module, str) and module.startswith("torch.") and isinstance(name, str) and is_private(name):
                yield node.lineno, name


def test_only_the_compat_files_use_private_names():
    sources = {str(file.relative_to(PACKAGE)): file.read_text() for file in PACKAGE.rglob("*.py")}
    sources = {name: source for name, source in sources.items() if name not in COMPAT_FILES}
    ours = Counter(name for source in sources.values() for name in defined_names(ast.parse(source)))
    uses = [f"{file}:{line}: {name}" for file, source in sources.items() for line, name in private_uses(source, ours)]
    assert not uses, f"Move these into one of {sorted(COMPAT_FILES)}, with a test here:\n" + "\n".join(uses)


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.thing()",
        "torch.ops.aten._flash_attention_forward(x)",
        "layer._modules['a']",
        "self._modules['a']",
        "super()._get_init_p2p_neighbors_ops()",
        "getattr(model, '_tied_weights_keys', None)",
        "optimizer.found_inf = x",
        "from torch.utils._pytree import tree_map",
        "from torch.optim.adam import _fused_adam",
        "import torch._dynamo",
        "from transformers.integrations.moe import ExpertsInterface",
        "from transformers import core_model_loading",
        "from peft.tuners.lora import LoraLayer",
        "('torch.serialization', '_get_layout')",
    ],
)
def test_the_scan_finds(line):
    assert list(private_uses(line, Counter()))


def test_the_scan_passes_our_own_private_names():
    source = "import transformers\nself._size = 1\nother._size += self._size + self._inherited\nos._exit(1)"
    assert not list(private_uses(source, Counter(["_inherited"])))


# torch


def test_fake_tensor_mode_and_torch_dispatch_mode(torch_compat):
    class Names(torch_compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    seen, huge = [], torch_compat.fake_tensor_maker()(torch.empty(2**40, 2, device="meta"))
    with Names():
        product = huge @ torch.ones(2, 3)
    assert product.shape == (2**40, 3) and product.is_cpu and "aten.mm.default" in seen
    with pytest.raises(RuntimeError, match="data pointer"):
        product.data_ptr()


def test_scaled_dot_product_flash_attention_for_cpu_and_its_backward(torch_compat):
    q, k, v, grad = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(4))
    scores = (q @ k.mT * 0.3).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf)
    expected = scores.softmax(-1) @ v
    with torch.no_grad():
        output, lse = torch_compat.cpu_flash_attention(q, k, v, 0.0, True, scale=0.3)
        grads = torch_compat.cpu_flash_attention_backward(grad, q, k, v, output, lse, 0.0, True, scale=0.3)
    torch.testing.assert_close((output, lse), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(grads, torch.autograd.grad(expected, (q, k, v), grad))


@pytest.mark.parametrize(
    ("alias", "positional"),
    [
        ("varlen_flash_attention", "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"),
        (
            "varlen_flash_attention_backward",
            "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k dropout_p is_causal rng_state",
        ),
        (
            "cudnn_attention",
            "query key value attn_bias cum_seq_q cum_seq_k max_q max_k compute_log_sumexp dropout_p is_causal",
        ),
        (
            "cudnn_attention_backward",
            "grad_out query key value out logsumexp philox_seed philox_offset attn_bias cum_seq_q cum_seq_k max_q "
            "max_k dropout_p is_causal",
        ),
    ],
    ids=["forward", "backward", "cudnn", "cudnn backward"],
)
def test_aten_flash_attention_takes_its_arguments_in_our_order(torch_compat, alias, positional):
    if "cudnn" in alias and torch.__version__ < (2, 9):
        pytest.skip("Skylift uses cuDNN's attention only from torch 2.14 on")
    names = [argument.name for argument in getattr(torch_compat, alias).default._schema.arguments]
    assert names[: len(positional.split())] == positional.split() and "scale" in names


def test_inductor_list_options(torch_compat):
    found = torch_compat.supported_compile_options(32, {"max_autotune": False, "no_such_option": 1})
    assert found["options"] == {"max_autotune": False} and torch.compile(torch.sin, **found)


def test_micro_pipeline_tp_and_enable_symm_mem_for_group(torch_compat):
    from torch.distributed._symmetric_memory import is_symm_mem_enabled_for_group

    assert torch_compat.supported_compile_options(8, {torch_compat.ASYNC_TP_OPTION: True})["options"]
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch_compat.enable_symmetric_memory(group := torch.distributed.group.WORLD)
    torch.distributed.destroy_process_group()
    assert is_symm_mem_enabled_for_group(group.group_name)


def test_world_pg_map_and_device_types(torch_compat):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.new_group([0])
    before = len(torch_compat._kept_backends)
    torch_compat.destroy_process_group()
    assert not torch.distributed.is_initialized()
    assert len(torch_compat._kept_backends) - before == (2 if torch.__version__ < (2, 9) else 0)


def test_abort_process_group(torch_compat):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch_compat.abort_process_groups()
    assert not torch.distributed.is_initialized()


@harness.needs_torch_2_9
def test_grouped_mm(torch_compat):
    rows, weights = torch.randn(6, 8), torch.randn(2, 8, 4)
    got = torch_compat.grouped_mm(rows, weights, offs=torch.tensor([2, 6], dtype=torch.int32))
    torch.testing.assert_close(got, torch.cat([rows[:2] @ weights[0], rows[2:] @ weights[1]]))


@pytest.mark.skipif(torch.__version__ >= (2, 8), reason="only torch 2.7 needs it")
def test_get_fsdp_state_and_its_reduce_op(torch_compat):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        module = torch.distributed.fsdp.fully_shard(nn.Linear(2, 2))
        assert module._get_fsdp_state()._fsdp_param_group.reduce_scatter_reduce_op is None
        torch_compat.sum_in_reduce_scatter(module)
        assert module._get_fsdp_state()._fsdp_param_group.reduce_scatter_reduce_op == torch.distributed.ReduceOp.SUM
    finally:
        torch.distributed.destroy_process_group()


def test_foreach_div_(torch_compat):
    tensors = [torch.tensor([2.0]), torch.tensor([4.0])]
    torch_compat.foreach_div_(tensors, torch.tensor(2.0))
    assert torch.cat(tensors).tolist() == [1, 2]


@pytest.mark.parametrize("retain", [False, True])
def test_get_current_graph_task_keep_graph(torch_compat, retain):
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(torch_compat.backward_retains_graph()))
    x.sum().backward(retain_graph=retain)
    assert seen == [retain]


def test_dcp_StorageInfo_and_get_layout(torch_compat):
    for module, name in torch_compat.DCP_INDEX_GLOBALS:
        assert getattr(importlib.import_module(module), name).__module__ == module, f"{module}.{name} has moved"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_mkldnn_reorder_linear_weight_and_linear_pointwise(torch_compat):
    x, weight, bias = torch.randn(3, 16), torch.randn(8, 16), torch.randn(8)
    got = torch_compat.onednn_linear(x, torch_compat.onednn_pack_weight(weight, 32), bias)
    torch.testing.assert_close(got, x @ weight.T + bias)
    for dense in (weight, weight.T.contiguous().T):
        torch.testing.assert_close(torch_compat.onednn_linear(x, dense, None), x @ weight.T)


def test_silu_backward(torch_compat):
    x, grad = torch.randn(5, requires_grad=True), torch.randn(5)
    torch.testing.assert_close(torch_compat.silu_backward(grad, x), torch.autograd.grad(x * x.sigmoid(), x, grad)[0])


def test_peft_lora_linear_class(hf_compat):
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"]))
    assert type(model.base_model.model[0]) is hf_compat.lora_linear_class()


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_fused_optimizers_grad_scale_and_found_inf(torch_compat, found_inf):
    weight = torch.zeros(1)
    weight.grad, optimizer = torch.tensor([8.0]), torch.optim.AdamW([weight], betas=(0.5, 0.5), fused=True)
    torch_compat.set_grad_scale(optimizer, torch.tensor(4.0), torch.tensor(found_inf))
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].item() == (0 if found_inf else 1)


def test_tensor_base_and_version(torch_compat):
    tensor = torch.zeros(4)
    assert torch_compat.view_base(tensor[1:]) is torch_compat.view_base(tensor) is tensor
    before = torch_compat.version_counter(tensor)
    tensor[1:].add_(1)
    assert torch_compat.version_counter(tensor) > before


def test_module_modules(torch_compat):
    model = nn.Sequential(nn.ReLU(), nn.Identity())
    view = torch_compat.with_children(model, {"0": nn.Identity()})
    assert (view(-torch.ones(1)).item(), model(-torch.ones(1)).item()) == (-1, 0)
    assert torch_compat.child_modules(view)["1"] is model[1]


def test_module_parameters_and_forward_hooks(torch_compat):
    layer = nn.Linear(1, 1)
    bias, vars(layer)["bias"] = layer.bias, None
    assert torch_compat.registered_parameter(layer, "bias") is bias
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        assert not torch_compat.has_forward_hooks(layer)
        with register(print):
            assert torch_compat.has_forward_hooks(layer)


def test_record_memory_history_and_snapshot(torch_compat):
    """Without a GPU, only the names can be checked against torch."""
    assert callable(torch.cuda.memory._record_memory_history) and callable(torch.cuda.memory._snapshot)
    calls, snapshot = [], {}
    memory = SimpleNamespace(_record_memory_history=lambda *x, **_: calls.append(x), _snapshot=lambda: {"segments": []})
    with torch_compat.memory_history(SimpleNamespace(memory=memory), snapshot):
        assert calls == [()]
    assert calls == [(), (None,)] and snapshot == {"segments": []}


def test_get_sequence_number_for_group(torch_compat):
    group = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)
    before = torch_compat.collectives_issued(group)
    group.allreduce([torch.ones(1)]).wait()
    assert torch_compat.collectives_issued(group) == before + 1


def test_elastic_agent_monitor_workers_and_pcontext(torch_compat):
    from torch.distributed.elastic.agent.server.api import WorkerSpec
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    codes = {}

    class Agent(torch_compat.ElasticAgentHook, LocalElasticAgent):
        def poll_workers(self, workers, close):
            codes.update({rank: worker.wait() for rank, worker in workers.items()})

    store = StaticTCPRendezvous("127.0.0.1", 0, 0, 1, "test", 10)
    spec = WorkerSpec("test", 2, store, entrypoint="sh", args=("-c", "exit $((RANK + 3))"), local_addr="127.0.0.1")
    with ThreadPoolExecutor() as pool:  # on the main thread, the agent would keep the signal handlers
        assert pool.submit(Agent(spec, DefaultLogsSpecs()).run).result().is_failed()
    assert codes == {0: 3, 1: 4}


@pytest.mark.parametrize("name", ["_get_init_p2p_neighbors_ops", "get_local_bwd_output", "set_local_bwd_input"])
@harness.needs_torch_2_9
def test_pipeline_stage_has_the_method_that_we_override(torch_compat, name):
    assert name in vars(torch_compat.PipelineStageFixes) and hasattr(PipelineStage, "has_backward")
    assert hasattr(PipelineStage, name), f"PipelineStage.{name} has moved"


# transformers and peft

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
SIZES |= {"vocab_size": 32, "intermediate_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **changes))


def moe():
    config = transformers.Qwen3MoeConfig(**SIZES, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=4)
    return transformers.Qwen3MoeForCausalLM(config)


def test_from_config(hf_compat):
    model = hf_compat.from_config(transformers.LlamaForCausalLM, llama().config, dtype=torch.bfloat16)
    assert model.lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("initialised", [False, True])
def test_init_weights_and_is_hf_initialized(hf_compat, initialised):
    layer = nn.Linear(4, 4)
    before = layer.weight.clone()
    hf_compat.mark_initialised(layer.weight, initialised)
    hf_compat.init_weights(llama(), layer)
    assert torch.equal(layer.weight, before) == initialised


def test_keep_in_fp32_modules_strict(hf_compat):
    assert hf_compat.stays_fp32(transformers.DeepseekV3ForCausalLM, "model.layers.3.mlp.gate.e_score_correction_bias")
    assert not hf_compat.stays_fp32(llama(), "lm_head.weight")


def test_tied_weights_keys(hf_compat):
    assert hf_compat.tied_weights(llama(tie_word_embeddings=True)) == {"lm_head.weight": "model.embed_tokens.weight"}


def test_supports_sdpa(hf_compat):
    assert hf_compat.supports_sdpa(llama()) and not hf_compat.supports_sdpa(transformers.GptOssForCausalLM)


def test_attn_implementation(hf_compat):
    config = llama().config
    hf_compat.use_attention_function(config, "compat_test", print)
    assert hf_compat.attention_function(config) is print


def test_can_record_outputs(hf_compat):
    assert hf_compat.outputs_router_logits(moe()) and not hf_compat.outputs_router_logits(llama())


def test_can_record_outputs_names_the_routers(hf_compat):
    model, found = moe(), []
    for router, index in hf_compat.routers(model):
        router.register_forward_hook(lambda _, __, output, index=index: found.append(output[index]))
    expected = model(input_ids=torch.tensor([[3, 4, 5]]), output_router_logits=True).router_logits
    torch.testing.assert_close(found, list(expected))


def test_peft_ParamWrapper(hf_compat):
    model = moe()
    peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=[], target_parameters=["experts.down_proj"]))
    layer = model.model.layers[0].mlp.experts
    assert isinstance(layer, hf_compat.param_wrapper_class())
    assert (layer.parameter_name, layer.num_experts, layer.lora_A["default"].weight.shape) == ("down_proj", 2, (6, 4))


def test_from_model_config(hf_compat):
    generation = transformers.GenerationConfig.from_model_config(llama().config)
    assert generation.to_dict()["_from_model_config"] is True
    hf_compat.mark_customised(generation)
    assert generation.to_dict()["_from_model_config"] is False


def test_ExpertsInterface(hf_compat):
    model, shapes = moe(), []
    hf_compat.use_experts_function(model, "compat_test", lambda _, *xs: shapes.extend(x.shape for x in xs) or xs[0])
    model(input_ids=torch.tensor([[3, 4, 5]]))
    assert shapes == [(3, 16), (3, 1), (3, 1)]


def test_apply_gate(hf_compat):
    gate, up = torch.randn(2, 3, 4)
    got = hf_compat.apply_gate(moe().model.layers[0].mlp.experts, torch.cat([gate, up], dim=1))
    torch.testing.assert_close(got, nn.functional.silu(gate) * up)


@pytest.mark.parametrize("name", ["has_gate", "has_bias", "is_transposed", "gate_up_proj", "down_proj", "num_experts"])
def test_experts_module_has(name):
    assert hasattr(moe().model.layers[0].mlp.experts, name)


def test_GenericForSequenceClassification_and_checkpoint_conversion_mapping(hf_compat):
    classifier = hf_compat.sequence_classifier_class(transformers.CohereForCausalLM)
    model = classifier(transformers.CohereConfig(**SIZES, num_labels=1))
    assert model(input_ids=torch.tensor([[3, 4]])).logits.shape == (1, 1)
    assert callable(hf_compat.conversion_mapping.register_checkpoint_conversion_mapping)


def test_conversion_mapping_and_core_model_loading(hf_compat):
    """The calls of `StoredModel`, on experts that a checkpoint has one by one."""
    model, target = moe(), "model.layers.0.mlp.experts.gate_up_proj"
    mapping, state = hf_compat.get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in mapping if isinstance(x, hf_compat.WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, hf_compat.WeightConverter)]
    stored = {}
    for expert, matrix in enumerate(state[target]):
        for part, half in zip(("gate", "up"), matrix.chunk(2), strict=True):
            stored[key := f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"] = half
            name, pattern = hf_compat.rename_source_key(key, renamings, converters, "model", state)
            (converter,) = (x for x in converters if pattern in x.source_patterns)
            converter.add_tensor(name, key, pattern, half)
    steps = [(type(x), x.dim) for x in converter.operations]
    assert steps == [(hf_compat.MergeModulelist, 0), (hf_compat.Concatenate, 1)] and converter.was_used()
    torch.testing.assert_close(converter.convert(target, model=model, config=model.config), {target: state[target]})
    assert sorted(["a.10.b", "a.9.b"], key=hf_compat.dot_natural_key) == ["a.9.b", "a.10.b"]


def test_weight_conversions_and_revert_weight_conversion(hf_compat):
    model = llama()
    hf_compat.set_weight_conversions(model, [hf_compat.WeightRenaming("old_head", "lm_head")])
    assert list(hf_compat.revert_weight_conversion(model, {"lm_head.weight": torch.ones(1)})) == ["old_head.weight"]


def test_convert_moe_packed_tensors(hf_compat):
    blocks = torch.full((1, 2, 1, 16), 0x42, dtype=torch.uint8)  # The codes 2 and 4 are 1.0 and 2.0 in e2m1.
    got = hf_compat.dequantise_mxfp4(blocks, torch.full((1, 2, 1), 128, dtype=torch.uint8))  # The scale is 2.
    assert got.shape == (1, 32, 2) and got[0, :, 0].tolist() == [2, 4] * 16


def test_render_jinja_template(hf_compat):
    chats, template = [[{"role": "user", "content": "Hi"}]], "{{ messages[0].content }}{{ eos_token }}"
    assert hf_compat.render_jinja_template(conversations=chats, chat_template=template, eos_token="!")[0] == ["Hi!"]


def test_get_backend(torch_compat, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        assert torch_compat.group_backend(torch.distributed.group.WORLD, torch.device("cpu")).name() == "gloo"
    finally:
        torch.distributed.destroy_process_group()


def test_compile_jinja_template(hf_compat):
    source = "{% set own = budget %}{% generation %}{{ own }}{{ raise_exception(messages) }}{% endgeneration %}"
    assert hf_compat.template_variables(source) == {"budget", "messages"}


def test_Conv1D(hf_compat):
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=32))
    assert isinstance(model.h[0].mlp.c_fc, hf_compat.Conv1D)


def test_peft_base_layer_original_module_and_key_prefix(hf_compat):
    model = llama()
    names, attention = set(model.state_dict()), model.model.layers[0].self_attn
    layers = [attention.q_proj, model.lm_head]
    wrapper = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    assert [hf_compat.unwrap_peft(x) for x in (attention.q_proj, model.lm_head)] == layers
    assert {hf_compat.strip_peft_wrappers(name) for name in model.state_dict() if ".lora_" not in name} == names
    assert set(wrapper.state_dict()) == {hf_compat.PEFT_PREFIX + name for name in model.state_dict()}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_token_adapter_and_target_modules_to_tie(hf_compat):
    def tied(**options):
        model = llama()
        model.config.tie_word_embeddings, model.lm_head.weight = True, model.model.embed_tokens.weight
        return model, peft.get_peft_model(model, peft.LoraConfig(r=1, **options)).peft_config["default"]

    model, _ = tied(target_modules=["q_proj"], trainable_token_indices=[3])
    assert hf_compat.shares_trainable_tokens(model.lm_head)
    assert hf_compat.mergeable_layer(model.lm_head).base_layer is hf_compat.unwrap_peft(model.lm_head)
    model, config = tied(target_modules=["embed_tokens"], ensure_weight_tying=True)
    hf_compat.separate_tied_adapters(model, config, dict(model.state_dict()))
    assert "lm_head" in config.target_modules
    assert (
        model.lm_head.lora_A["default"].weight.data_ptr()
        != model.model.embed_tokens.lora_embedding_B["default"].data_ptr()
    )


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_peft_pissa_init_and_olora_init(hf_compat, method):
    layer = (
        peft.get_peft_model(llama(), peft.LoraConfig(r=1, target_modules=["q_proj"]))
        .model.model.layers[0]
        .self_attn.q_proj
    )
    before = layer.weight.clone()
    hf_compat.subtract_initial_adapter(layer, method)
    assert not torch.allclose(layer.weight, before)
    torch.testing.assert_close(layer.weight + layer.get_delta_weight("default"), before)
