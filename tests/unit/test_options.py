"""Released flags and Config fields stay accepted, and each spelling of a value gives the value that it means."""

import dataclasses
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import harness
import skylift
import tiny
from rl_tasks import SMALL, add, named
from skylift import Config, SkyliftError, recipes
from skylift.cli.flags import Parser
from skylift.cli.main import run
from skylift.config import yaml_file
from skylift.config.no_effect import warn_for_run
from skylift.config.values import FIELDS, build, convert, flag, flatten, plain_type

# What version 0.1.0 was released with. Names may be added to the product, but none of these may go.
RELEASED_FIELDS = """model data.files data.weights data.validation data.columns data.chat_template data.documents
    data.cross_document_attention data.encoding data.on_error data.cache data.workers output method steps epochs
    batch_size max_length lr seed shuffle precision dropout model_config indexer_weight allow_pickle export_dtype
    eval_data eval_tasks eval_every micro_tokens share_prefixes device compile nproc deterministic profile record
    wandb memory.recompute memory.recompute_layers memory.offload_activations memory.offload_optimizer
    memory.mlp_chunk memory.batches_per_gather quant.base quant.aware quant.export parallel.tp parallel.pp
    parallel.cp parallel.ep parallel.replicas parallel.cp_mode parallel.pp_schedule parallel.pp_chunks
    parallel.pp_layers parallel.timeout parallel.ray parallel.restarts optim.name optim.schedule optim.warmup
    optim.min_lr optim.decay_share optim.weight_decay optim.clip optim.beta1 optim.beta2 optim.eps optim.states
    optim.max_bad_steps lora.rank lora.alpha lora.dropout lora.targets lora.full moe.aux_weight moe.bias_rate
    mtp.layers mtp.weight dpo.loss dpo.beta dpo.label_smoothing dpo.margin dpo.desirable_weight
    dpo.undesirable_weight rl.reward rl.reward_weights rl.format rl.variant rl.group_size rl.max_new_tokens
    rl.temperature rl.top_k rl.top_p rl.stop rl.clip rl.clip_high rl.kl rl.entropy rl.updates rl.mini_batches
    rl.max_rounds rl.overlong rl.critic rl.critic_lr rl.gamma rl.gae_lambda rl.value_clip rl.tools rl.max_turns
    rl.timeout rl.workers rl.staleness rl.correction_cap rl.engine rl.server rl.replay rl.replay_routing
    media.processor media.freeze media.encoder_lr media.projector_lr media.together media.video_fps
    media.video_frames media.limit media.urls media.chunk diffusion.resolution diffusion.buckets diffusion.frames
    diffusion.timesteps diffusion.shift diffusion.prompt_dropout diffusion.text_length diffusion.ema
    checkpoint.every checkpoint.keep checkpoint.background checkpoint.export_every"""
RELEASED_FLAGS = {
    "train": """--model --data --data.weights --data.validation --data.columns --data.chat-template --data.documents
        --data.cross-document-attention --data.encoding --data.on-error --data.cache --data.workers --output
        --method --steps --epochs --batch-size --max-length --lr --seed --shuffle --precision --dropout
        --model-config --indexer-weight --allow-pickle --export-dtype --eval-data --eval-tasks --eval-every
        --micro-tokens --share-prefixes --device --compile --nproc --deterministic --profile --record --wandb
        --memory.recompute --memory.recompute-layers --memory.offload-activations --memory.offload-optimizer
        --memory.mlp-chunk --memory.batches-per-gather --quant.base --quant.aware --quant.export --parallel.tp
        --parallel.pp --parallel.cp --parallel.ep --parallel.replicas --parallel.cp-mode --parallel.pp-schedule
        --parallel.pp-chunks --parallel.pp-layers --parallel.timeout --parallel.ray --parallel.restarts --optim.name
        --optim.schedule --optim.warmup --optim.min-lr --optim.decay-share --optim.weight-decay --optim.clip
        --optim.beta1 --optim.beta2 --optim.eps --optim.states --optim.max-bad-steps --lora.rank --lora.alpha
        --lora.dropout --lora.targets --lora.full --moe.aux-weight --moe.bias-rate --mtp.layers --mtp.weight
        --dpo.loss --dpo.beta --dpo.label-smoothing --dpo.margin --dpo.desirable-weight --dpo.undesirable-weight
        --rl.reward --rl.reward-weights --rl.format --rl.variant --rl.group-size --rl.max-new-tokens
        --rl.temperature --rl.top-k --rl.top-p --rl.stop --rl.clip --rl.clip-high --rl.kl --rl.entropy --rl.updates
        --rl.mini-batches --rl.max-rounds --rl.overlong --rl.critic --rl.critic-lr --rl.gamma --rl.gae-lambda
        --rl.value-clip --rl.tools --rl.max-turns --rl.timeout --rl.workers --rl.staleness --rl.correction-cap
        --rl.engine --rl.server --rl.replay --rl.replay-routing --media.processor --media.freeze --media.encoder-lr
        --media.projector-lr --media.together --media.video-fps --media.video-frames --media.limit --media.urls
        --media.chunk --diffusion.resolution --diffusion.buckets --diffusion.frames --diffusion.timesteps
        --diffusion.shift --diffusion.prompt-dropout --diffusion.text-length --diffusion.ema --checkpoint.every
        --checkpoint.keep --checkpoint.background --checkpoint.export-every --config --resume""",
    "inspect": """--model --data --data.columns --data.chat-template --data.documents --data.encoding
        --data.on-error --data.workers --media.processor --media.video-fps --media.video-frames --media.limit
        --media.urls --data.cache --data.cross-document-attention --method --max-length --model-config --samples
        --json""",
    "preprocess": """--model --data --data.columns --data.chat-template --data.documents --data.encoding
        --data.on-error --data.workers --media.processor --media.video-fps --media.video-frames --media.limit
        --media.urls --data.cache --max-length --output --format""",
    "generate": """--model --data --data.columns --data.chat-template --data.documents --data.encoding
        --data.on-error --data.workers --media.processor --media.video-fps --media.video-frames --media.limit
        --media.urls --data.cache --max-length --precision --device --seed --model-config --allow-pickle
        --diffusion.resolution --diffusion.frames --diffusion.text-length --output --denoising-steps --guidance
        --samples --max-new-tokens --rl.max-new-tokens --temperature --rl.temperature --top-k --rl.top-k --top-p
        --rl.top-p --stop --rl.stop""",
    "chat": """--model --data.chat-template --max-length --precision --device --seed --model-config --allow-pickle
        --system --max-new-tokens --rl.max-new-tokens --temperature --rl.temperature --top-k --rl.top-k --top-p
        --rl.top-p --stop --rl.stop""",
    "eval": """--model --precision --device --model-config --allow-pickle --micro-tokens --share-prefixes
        --data.encoding --data.documents --task --data --output --shots --limit --max-length --max-new-tokens
        --allow-code --code-seconds""",
    "convert": """--model --output --to --config --lora --weights-only --keep-adapter --allow-pickle --tp --pp --vpp
        --ep --etp --pp-layers --noop-layers --mtp-layers --dualpipev --grouped-gemm --tp-extend-ep --mla-mm-split
        --transformer-engine""",
    "plan": """--model --model-config --method --batch-size --max-length --precision --micro-tokens --lora.rank
        --optim.states --quant.base --rl.group-size --memory.recompute --memory.offload-optimizer --parallel.tp
        --parallel.pp --parallel.cp --parallel.ep --parallel.replicas --device --count --network --top --json
        --output""",
    "report": "--output",
    "compare": "--tolerance",
    "doctor": "--json --device",
}


def test_every_released_field_is_accepted():
    for key in RELEASED_FIELDS.split():
        group, _, name = key.rpartition(".")
        owner = getattr(Config(), group) if group else Config()
        assert dataclasses.replace(owner, **{name: getattr(owner, name)}) == owner
        assert convert(key, getattr(owner, name)) == getattr(owner, name)


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_every_released_flag_is_accepted(command, capsys):
    with pytest.raises(SystemExit):
        run([command, "--help"])
    usages = re.findall(r"^  (--.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    assert set(RELEASED_FLAGS[command].split()) - set(re.findall(r"--[\w.-]+", " ".join(usages))) == set()


def test_the_mindspeed_command_is_accepted(cli):
    assert cli("mindspeed", "--help")[0] == 0


def from_flags(*words):
    return Parser("train", "", FIELDS).read(list(words))[0]


def test_every_number_and_switch_reads_the_same_from_flags_yaml_and_python(tmp_path):
    generator, expected, spelled = random.Random(0), {}, {}
    full_width = str.maketrans("0123456789", "０１２３４５６７８９")
    for _ in range(10):
        for key in RELEASED_FIELDS.split():
            bounds = FIELDS[key].metadata["bounds"]
            low, high = bounds.get("least", bounds.get("above", 0)), bounds.get("most", bounds.get("below", 10**6))
            if plain_type(key) is int:
                value = generator.randrange(low, high)
                spellings = [f"{value}", f"+{value}", f"{value:_}", f" 00{value} ", f"{value}".translate(full_width)]
            elif plain_type(key) is float:
                value = generator.uniform(low, high)
                spellings = [f"{value}", f"{value:.17e}", f"+{value:_}", f"{value}".translate(full_width)]
            elif plain_type(key) is bool:
                value = generator.random() < 0.5
                spellings = ("true True YES on 1" if value else "false FALSE no Off 0").split()
            else:
                continue
            expected[key], spelled[key] = value, generator.choice(spellings)
        (path := tmp_path / "job.yaml").write_text("".join(f"{k}: '{x}'\n" for k, x in spelled.items()), "utf-8")
        configs = [from_flags(*(f"{flag(key)}={text}" for key, text in spelled.items())), build(yaml_file.load(path))]
        for config in [*configs, build(flatten(spelled)), build(flatten(expected))]:
            owners = {key: getattr(config, key.partition(".")[0]) if "." in key else config for key in expected}
            values = {key: getattr(owner, key.rpartition(".")[2]) for key, owner in owners.items()}
            assert repr(values) == repr(expected)  # which also tells 1 from 1.0 and True


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("lr", 1, 1.0),
        ("lr", np.float32(0.1), 0.1),
        ("steps", np.int64(3), 3),
        ("steps", None, None),
        ("seed", 2**63 - 1, 2**63 - 1),
        ("shuffle", np.False_, False),
        ("model", Path("a/b"), "a/b"),
        ("model", "not-utf-8-\udcff", "not-utf-8-\udcff"),
        ("data.files", Path("a"), ("a",)),
        ("data.weights", ["1", 2], (1.0, 2.0)),
        ("profile", [3, "10-12"], ("3", "10-12")),
        ("media.freeze", "encoder", ("encoder",)),
        ("data.columns", ["a=1,b=x", '{"c": "d"}'], {"a": "1", "b": "x", "c": "d"}),
        ("model_config", ["a=1", "b=False", "c=[1, 2]", "d=x,y"], {"a": 1, "b": False, "c": [1, 2], "d": "x,y"}),
        ("model_config", {"a": (1, Path("b"))}, {"a": [1, "b"]}),
    ],
    ids=ascii,
)
def test_other_forms(key, given, expected):
    assert repr(convert(key, given)) == repr(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("steps: 1.5", "--steps must be a whole number, not 1.5."),
        ("steps: true", "--steps must be a whole number, not True."),
        ("seed: 0-50", "--seed must be a whole number, not '0-50'."),
        ("batch_size:", "--batch-size must be a whole number, not None."),
        ("steps: 0", "--steps must be at least 1, not 0."),
        ("lr: fast", "--lr must be a number, not 'fast'."),
        ("lr: .inf", "--lr must be a finite number, not inf."),
        ("rl: {top_p: 1.5}", "--rl.top-p must be at most 1, not 1.5."),
        ("optim: {beta1: 1.0}", "--optim.beta1 must be below 1, not 1.0."),
        ("data: {weights: [1, -0.5]}", "--data.weights must be at least 0, not -0.5."),
        ("shuffle: maybe", "--shuffle must be true or false, not 'maybe'."),
        ("output: 3", "--output must be text, not 3."),
        ("data: {columns: {a: 1}}", "--data.columns must be text, not 1."),
        ("optim: {name: sgd}", "--optim.name must be one of adamw, muon, not 'sgd'."),
        ("dpo: {loss: x}", "--dpo.loss must be one of sigmoid, ipo, hinge, simpo, orpo, kto, not 'x'."),
        ("model_config: deep", "--model-config takes NAME=VALUE or a JSON object, not 'deep'."),
        ("stpes: 3", "unknown option --stpes. Did you mean --steps?"),
        (f"steps: {10**20}", f"--steps must be at most 1e+18, not {10**20}."),
        ("rl: {clip: 1.0e+200}", "--rl.clip must be at most 3e+38, not 1e+200."),
        (f"eval_every: {10**200}", "--eval-every must be at most 1e+100, not a number of over 100 digits."),
        ("lr: !!float fast", "'fast' is not a valid float. Correct it or, if it is text, put it in quotes."),
        ("shuffle: !!bool x", "'x' is not a valid bool. Correct it or, if it is text, put it in quotes."),
        ("seed: 0x_", "'0x_' is not a valid int. Correct it or, if it is text, put it in quotes."),
        ('output: "a\\0"', "--output has a character that no name may hold: 'a\\x00'. Remove it."),
        ("output: ~no-one/a", "--output: '~no-one/a' is in no user's home. Begin it with ~/ or ./ instead."),
        (r'output: "\UFFFFFFFF"', "an escape or a number is out of range. Correct it."),
        ("model_config: &a {b: *a}", "the alias *a is inside its own value. Remove it."),
        ("data: " + "[" * 70, "it is nested deeper than 64 levels. Flatten it."),
    ],
)
def test_a_bad_value_names_its_line_its_flag_and_the_form_that_it_takes(line, message, tmp_path):
    (path := tmp_path / "job.yaml").write_text(f"model: m\n{line}\n")
    with pytest.raises(SkyliftError) as error:
        yaml_file.load(path)
    assert str(error.value) == f"{path}, line 2: {message}"


@pytest.mark.parametrize(("words", "unwanted"), [(["--help"], "torch|pydantic"), (["train", "--help"], "torch")])
def test_help_imports_nothing_heavy(words, unwanted):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "skylift", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "skylift.cli.main" in done.stderr
    assert not re.search(rf"\| +({unwanted})$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("first", "further"),
    [("[1, 2]", "[*{0}, *{0}, *{0}]"), ("{k: 1}", "{{<<: [*{0}, *{0}, *{0}]}}"), ("x" * 2000, "[*{0}, *{0}]")],
    ids=["lists", "merges", "text"],
)
def test_aliases_may_repeat_a_value_but_not_without_end(first, further, tmp_path):
    lines = [
        "model_config:",
        f"  a0: &a0 {first}",
        *(f"  a{n + 1}: &a{n + 1} {further.format(f'a{n}')}" for n in range(40)),
    ]
    (path := tmp_path / "job.yaml").write_text("\n".join(lines[:5]))
    assert yaml_file.load(path) == yaml.safe_load(path.read_text())
    path.write_text("\n".join(lines))
    with pytest.raises(SkyliftError, match=r"job.yaml, line 1\d: with its aliases written out"):
        yaml_file.load(path)


def test_what_looks_like_a_date_is_text(tmp_path):
    (path := tmp_path / "job.yaml").write_text("output: 2031-02-30\nwandb: 2031-02-03\n")
    assert yaml_file.load(path) == {"output": "2031-02-30", "wandb": "2031-02-03"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 10**12}, "Lower --batch-size"),
        ({"lora__rank": 2, "lora__full": [""]}, "has an empty name"),
        ({"rl__engine": "vllm", "rl__server": "http://localhost:port"}, "needs --rl.server"),
        ({"nproc": 10**5}, "--nproc is over the limit"),
        ({"model_config": {"num_hidden_layers": 10**9}}, "num_hidden_layers is over the limit"),
        ({"rl__reward": ["format"], "rl__format": "a{99999999999999999999}"}, "not a regular expression"),
        ({"eval_tasks": [f"gsm8k=x?shots={10**30}"]}, "--shots must be at most"),
    ],
)
def test_an_absurd_value_is_refused(options, message):
    with pytest.raises(SkyliftError, match=message):
        harness.settings("m", "d", **SMALL | options)


def test_a_huge_batch_is_refused_only_if_a_step_would_have_it(llama, chats, tmp_path):
    assert len(list(skylift.load_data(harness.settings(llama, chats, batch_size=10**20)).remaining_batches(0))) == 1
    with pytest.raises(SkyliftError, match="Lower --batch-size"):
        harness.data(llama, tiny.write_rows(tmp_path / "t.jsonl", [{"text": "words"}]), batch_size=10**20)


@pytest.mark.parametrize(
    ("idle", "cure", "named_flag"),
    [
        ({"data__weights": [2]}, {"data": ["d", "e"], "data__weights": [2, 1]}, "--data.weights"),
        ({"optim__schedule": "linear", "optim__warmup": 10}, {"optim__warmup": 5}, "--optim.schedule"),
        ({"checkpoint__export_every": 11}, {"checkpoint__export_every": 10}, "--checkpoint.export-every"),
        ({"rl__clip": 0.1}, {"rl__updates": 2}, "--rl.clip"),
        ({"rl__variant": "gspo"}, {"rl__mini_batches": 2}, "--rl.variant"),
        ({"method": "dapo", "rl__clip_high": 0.3}, {"rl__clip_high": None}, "--rl.clip-high"),
        ({"method": "ppo", "rl__value_clip": 0.1}, {"rl__updates": 2}, "--rl.value-clip"),
        ({"rl__reward_weights": [3]}, {"rl__variant": "dr_grpo"}, "--rl.reward-weights"),
        ({"rl__tools": [named(add)], "rl__max_turns": 1}, {"rl__max_turns": 2}, "--rl.tools"),
        ({"rl__replay": "run"}, {"rl__replay": None}, "--rl.reward"),
        ({"max_length": 10}, {"max_length": 20}, "--rl.max-new-tokens"),
        ({"rl__top_k": 1, "rl__top_p": 0.5}, {"rl__top_k": 2}, "--rl.top-p"),
    ],
)
def test_an_option_without_effect_gets_a_warning_until_it_has_one(idle, cure, named_flag, capsys):
    def warnings(options):
        config = harness.settings("m", **{"data": "d"} | SMALL | options)
        recipes.pick(config).check_effects(config)
        warn_for_run(config, 10, 1)
        return capsys.readouterr().err

    assert re.match(rf"warning: {named_flag}[ ,].*no effect here", warnings(idle))
    assert not warnings(idle | cure)


@pytest.mark.parametrize(
    "options",
    [{"method": "dpo", "dpo__beta": 0.3}, SMALL | {"rl__entropy": 0.1}, SMALL | {"method": "ppo", "rl__clip": 0.1}],
)
def test_an_option_of_the_built_in_loss_is_refused_beside_your_own(options, llama, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    with pytest.raises(SkyliftError, match="which --loss replaces"):
        skylift.train(harness.settings(llama, pairs, tmp_path / "out", **options), loss=lambda out: out.logprobs.sum())
