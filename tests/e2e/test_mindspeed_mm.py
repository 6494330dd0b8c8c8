"""MindSpeed-MM's scripts: losses are compared with plain transformers or a run by hand, options with worked values."""

import copy
import json
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import yaml
from PIL import Image
from safetensors.torch import load_file

import plain
import tiny
import tiny_media
from harness import metrics
from skylift.config import yaml_file
from skylift.data.media import sources
from skylift.errors import SkyliftError
from skylift.mindspeed import entry_points, programs
from skylift.mindspeed.flags import Invocation, flag_table
from skylift.mindspeed.shell import Word

CHATS = {
    "dataset_type": "huggingface",
    "attr": {"images": "pictures", "messages": "turns", "role_tag": "role", "videos": None},
    "preprocess_parameters": {"model_name_or_path": "hf", "image_max_pixels": 4096, "image_min_pixels": 0},
    "basic_parameters": {"template": "own", "dataset_dir": "media", "dataset": "lists/chats.json", "max_samples": 2},
}
FILES = {
    "fsdp2.yaml": {
        "parallel": {"fully_shard_parallel_size": "auto", "fsdp_plan": {"apply_modules": ["model.{*}"]}},
        "data": {"dataset_param": CHATS, "dataloader_param": {"shuffle": False, "num_workers": 8}},
        "model": {"model_id": "idefics3", "model_name_or_path": "hf", "freeze": ["model.vision_model"]},
        "training": {"micro_batch_size": 1, "gradient_accumulation_steps": 2, "train_iters": 1, "lr": 0.01}
        | {"load": "converted", "save": "run"},
    },
    "chats.json": {"dataset_param": CHATS},
    "vlm.json": {
        "model_id": "qwen2_5vl",
        "image_encoder": {"vision_encoder": {"num_layers": 32}, "vision_projector": {"freeze": True}},
        "text_decoder": {"num_layers": 3, "pipeline_num_layers": [1, 2], "hidden_dropout": 0.0},
    },
    "wan.json": {
        "task": "t2v",
        "diffusion": {"model_id": "wan_flow_match_scheduler", "shift": 5},
        "predictor": {"model_id": "wandit", "num_layers": 2, "patch_size": [1, 2, 2]},
        "ae": {"from_pretrained": "pipeline/vae"},
    },
    "videos.json": {
        "dataset_param": {
            "basic_parameters": {"data_path": "data.txt", "data_storage_mode": "combine"},
            "preprocess_parameters": {"num_frames": 5, "max_hxw": 256, "auto_interval": False, "frame_interval": 2},
        }
    },
    "dance.json": {"reward": {"ckpt_dir": "hps", "model_name": "ViT-H-14"}, "diffusion": {"model_id": "FLUX"}},
    "prompts.json": {"dataset_param": {"basic_parameters": {"data_path": "captions.json"}}},
    "sharding.yaml": {"sharding_size": "auto", "param_dtype": "bf16", "recompute_modules": ["blocks.{*}"]},
    "accelerate.yaml": {"num_processes": 4, "num_machines": 1, "deepspeed_config": {"zero_stage": 2}},
}
MEGATRON = "--global-batch-size 2 --train-iters 1 --lr 0.01 --save run"
FSDP2 = "mindspeed_mm/fsdp/train/trainer.py fsdp2.yaml"
VLM = f"pretrain_vlm.py {MEGATRON} --mm-model vlm.json --mm-data chats.json --mm-tool tools.json"
SORA = f"pretrain_sora.py {MEGATRON} --mm-model wan.json --mm-data videos.json --load pipeline/transformer/"
DANCE = "posttrain_flux_dancegrpo.py --mm-model dance.json --mm-data prompts.json --load flux --train-iters 3"
DREAMBOOTH = (
    "train_dreambooth_lora_sd3.py --pretrained_model_name_or_path=sd3 --instance_data_dir=dog --instance_prompt=a"
)
DIFFSYNTH = "qwen_image/model_training/train.py --model_paths Q/E/transformer/x --dataset_metadata_path list.csv"
OCR = "finetune_ocr2.py --load hf --data-path rows.jsonl"
EIGHT = "torchrun --nproc_per_node 8"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("media", "lists"):
        Path(folder).mkdir()
    for name, values in FILES.items():
        Path(name).write_text(json.dumps(values, indent="\t") if name.endswith("json") else yaml.dump(values))


def succeeds(result):
    status, printed, errors = result
    assert status == 0, errors
    return printed


def translate(cli, command):
    Path("launch.sh").write_text(command)
    Path("job.yaml").write_text(printed := succeeds(cli("translate", "launch.sh")))
    assert "yet to be put right" not in printed
    return yaml_file.load(Path("job.yaml")), printed


def test_a_script_and_its_translation_train_as_plain_transformers(cli):
    tiny_media.save(Path("hf"), "idefics3")
    rows, losses = [], []
    model, processor = plain.load("hf", transformers.AutoModelForImageTextToText), tiny_media.processor("idefics3")
    for seed, answer in enumerate(["a kite", "nine quiet hills", "never read"]):
        name, image = tiny_media.write_media(Path("media"), "image", seed)
        turns = [{"role": "user", "content": "<image>what"}, {"role": "assistant", "content": answer}]
        rows.append({"turns": copy.deepcopy(turns), "pictures": [f"./media/{name}" if seed else name]})
        turns[0]["content"] = [{"type": "image"}, {"type": "text", "text": "what"}]
        texts = [processor.apply_chat_template(turns[:1], add_generation_prompt=True)]
        texts.append(processor.apply_chat_template(turns).removesuffix("\n"))
        prompt, whole = (processor(text=[text], images=[image], return_tensors="pt") for text in texts)
        start = prompt["input_ids"].shape[1]
        logits = model(**whole).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, whole["input_ids"][0, start:], reduction="none"))
    Path("lists/chats.json").write_text(json.dumps(rows, indent=1))
    expected = pytest.approx(torch.cat(losses[:2]).mean().item(), rel=1e-5)

    succeeds(cli("mindspeed", *FSDP2.split(), "--data.workers", 1))
    assert metrics("run")[0]["loss"] == expected
    assert "rows-v1/" in succeeds(cli("cache"))
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("hf", "run/model"))
    assert {name for name in before if before[name].equal(after[name])} == {x for x in before if "vision_model" in x}

    _, printed = translate(cli, f"torchrun --nproc_per_node 1 {FSDP2} --training.save again --data.workers 1")
    for line in printed.replace("THIS_FILE", "job.yaml").splitlines()[1:3]:
        succeeds(cli(*shlex.split(line)[2:]))
    assert metrics("again")[0]["loss"] == expected


@pytest.mark.slow
def test_a_video_script_trains_as_its_options_do_by_hand(cli):
    pytest.importorskip("diffusers")
    import tiny_diffusion

    tiny_diffusion.save(Path("pipeline"), "wan")
    for seed, folder in enumerate(("media", "lists")):  # two data sets, whose videos have one name
        tiny_media.write_video(Path(folder, "a.mov"), np.stack([tiny_media.picture(9 * seed + n) for n in range(9)]))
        Path(f"{seed}.json").write_text(json.dumps([{"path": "a.mov", "cap": folder, "num_frames": 9, "fps": 2}]))
    Path("data.txt").write_text("media,0.json\nlists,1.json\n")
    tiny.write_rows(
        Path("own.jsonl"), [{"prompt": folder, "video": f"{folder}/a.mov"} for folder in ("media", "lists")]
    )
    succeeds(cli("mindspeed", *SORA.split()))
    by_hand = """--method diffusion --model pipeline --data own.jsonl --output own --steps 1 --batch-size 2 --seed 1234
        --precision fp32 --diffusion.resolution 16 --diffusion.frames 5 --diffusion.frame-interval 2 --diffusion.shift 5
        --diffusion.timesteps uniform --diffusion.weighting bell --diffusion.prompt-dropout 0"""
    succeeds(cli("train", *by_hand.split()))
    assert metrics("run")[0]["loss"] == metrics("own")[0]["loss"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            f"{EIGHT} --nnodes 2 {FSDP2} --parallel.ulysses_parallel_size 4 --training.lr_warmup_ratio 0.1 "
            "--model.model_id qwen3_vl_moe --model.freeze model.visual --features.recompute true",
            {"batch_size": 2 * 16 // 4, "parallel.cp": 4, "optim.warmup_share": 0.1, "moe.aux_weight": 0, "nproc": None}
            | {"media.freeze": ("encoder", "projector"), "memory.recompute": "full", "media.image_max_pixels": 4096},
        ),
        (
            f"{EIGHT} {FSDP2} --training.val_interval 5 --data.val_dataset_param.basic_parameters.dataset other.json "
            "--training.lora.enable true --training.lora.target_modules 'layers.{*}.self_attn.q_proj'",
            {"eval_data": ("held-out-other.rows.jsonl",), "eval_every": 5, "lora.targets": ("self_attn.q_proj",)},
        ),
        (
            f"{EIGHT} {VLM} --pipeline-model-parallel-size 2 --lora-target-modules linear_qkv --load $BLANK --bf16",
            {"model": "hf", "parallel.pp_layers": (1, 2), "media.freeze": ("encoder", "projector"), "nproc": 8}
            | {"lora.rank": 8, "lora.alpha": 16, "lora.targets": ("q_proj", "k_proj", "v_proj"), "precision": "bf16"},
        ),
        (
            f"msrun --worker_num 4 --local_worker_num 4 {SORA} --model.diffusion.min_timestep_boundary 0.417 "
            "--fsdp2-config-path sharding.yaml --lora-target-modules proj_out,ffn.0 --tensor-model-parallel-size 2",
            {"model": "pipeline", "diffusion.denoiser": "low", "diffusion.resolution": 16, "precision": "bf16"}
            | {"lora.targets": ("to_out.0", "ffn.net.0.proj"), "parallel.tp": None, "nproc": 4},
        ),
        (
            f"{EIGHT} {DANCE} --num_generations 12 --gradient_accumulation_steps 4 --h 256 --w 1024",
            {"method": "flow-grpo", "batch_size": 8, "rl.mini_batches": 3, "diffusion.resolution": None}
            | {"rl.reward": ("model:hps",), "diffusion.same_noise": False},
        ),
        (
            'rank=16\nfor para in $*; do rank=$(echo ${para#*=}); done\nout="$(pwd)/logs"\n'
            f"accelerate launch --config_file accelerate.yaml ./{DREAMBOOTH} --rank=$rank --output_dir=$out "
            "--train_batch_size=3 --gradient_accumulation_steps=2 --lr_scheduler=constant --lr_warmup_steps=9",
            {"batch_size": 3 * 2 * 4, "lora.rank": 16, "lora.alpha": 16, "optim.warmup": None, "output": "./logs"}
            | {"diffusion.scheduler_shift": True, "diffusion.buckets": False, "data.files": ("dog.rows.jsonl",)},
        ),
        (
            f"accelerate launch --num_processes 2 {DIFFSYNTH} --num_epochs 3 --dataset_repeat 2",
            {"model": "Q/E", "epochs": 6, "batch_size": 2, "diffusion.resolution": 1024},
        ),
        (f"{EIGHT} {OCR} --freeze-decoder", {"media.freeze": ("language",), "optim.warmup_share": 0.1, "model": "hf"}),
    ],
    ids=["fsdp2", "validation", "vlm", "sora", "dance", "dreambooth", "diffsynth", "ocr"],
)
def test_options_without_weights_or_data(command, expected, cli):
    options, _ = translate(cli, command)
    assert {key: options.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FSDP2} --model.model_id qwen3_tts", "qwen3_tts, a model that neither transformers nor diffusers has"),
        (f"{FSDP2} --training.lr_decay_styl linear", "Did you mean training.lr-decay-style?"),
        (f"{FSDP2} --model.freeze model.visual.blocks.3", "not model.visual.blocks.3"),
        (f"{FSDP2} --data.dataset_param.basic_parameters.train_on_prompt true", "train_on_prompt: Skylift supervises"),
        (f"{FSDP2} --training.load trained", "MindSpeed-MM has trained these weights"),
        (VLM, "vlm.json, line 12: text_decoder.num_layers: the model is built from hf/config.json"),
        (f"{SORA} --model.diffusion.max_timestep_boundary 0.417", "parts the denoisers at 0.875"),
        (f"{SORA} --mm-data gone.json", "gone.json does not exist"),
        (f"{DREAMBOOTH} --with_prior_preservation", "--with_prior_preservation: Skylift has no such loss"),
    ],
    ids=["model", "misspelt", "freeze", "prompt", "trained", "sizes", "boundary", "no file", "prior"],
)
def test_what_would_train_otherwise_is_refused_by_name(command, message, cli):
    files = {"hf/config.json": '{"text_config": {"num_hidden_layers": 28}}'}
    files |= {
        "trained/latest_checkpointed_iteration.txt": "500\n",
        "pipeline/model_index.json": '{"boundary_ratio": 0.9}',
    }
    for name, text in files.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    Path("launch.sh").write_text(f"{EIGHT} {command}")
    status, printed, errors = cli("translate", "launch.sh")
    assert (status, printed) == (1, "") and message in errors


def test_a_batch_that_only_running_could_tell_has_to_be_filled_in(cli):
    Path("launch.sh").write_text(f"N=$(hostname -I | wc -w)\n{EIGHT} {VLM} --global-batch-size $(($N*8))")
    Path("job.yaml").write_text(printed := succeeds(cli("translate", "launch.sh")))
    assert "Fill in batch_size, for launch.sh, line 2: --global-batch-size" in printed
    assert "--batch-size must be a whole number" in cli("train", "job.yaml")[2]


def rewritten(cli, *words):
    succeeds(cli("mindspeed", "rows", *words, "--output", "out.jsonl"))
    return [json.loads(line.replace(str(Path.cwd()), "")) for line in Path("out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("layout", "theirs", "ours"),
    [
        (
            "chats",
            {"conversations": [{"role": "<|User|>", "content": "OCR.", "images": ["a.png"]}]},
            {"conversations": [{"role": "user", "content": "OCR."}], "images": ["/media/a.png"]},
        ),
        (
            "chats",
            {"messages": [{"role": "user", "content": "Write: <|startofspeech|>!a.wav<|endofspeech|>"}]},
            {"messages": [{"role": "user", "content": "Write: <audio>"}], "audios": ["/media/a.wav"]},
        ),
        (
            "pictures",
            {"path": "a.JPG", "cap": ["one", "two"], "file": "features/a.pt", "fps": 2, "cut": [0, 9]},
            {"prompt": "one", "image": "/media/a.JPG", "cut": [0, 9]},
        ),
        (
            "pictures",
            {"video": "a.mp4", "cap": "x", "src_video": "b.mp4", "src_video_mask": None, "src_ref_images": ["c.png"]},
            {"prompt": "x", "video": "/media/a.mp4", "source_video": "/media/b.mp4", "source_images": ["/media/c.png"]},
        ),
        (
            "pictures",
            {"file": "a.mp4", "file_rejected": "b.mp4", "captions": "x"},
            {"prompt": "x", "chosen": "/media/a.mp4", "rejected": "/media/b.mp4"},
        ),
    ],
    ids=["ocr", "funasr", "features", "vace", "dpo"],
)
def test_layouts_of_rows(layout, theirs, ours, cli):
    Path("theirs.json").write_text(json.dumps([theirs]))
    assert rewritten(cli, layout, "theirs.json", "--media", "media") == [ours]


def test_a_folder_of_images_takes_its_captions_or_one_prompt(cli):
    for name in ("a.png", "b.png", "._a.png"):
        Image.new("RGB", (2, 2)).save(Path("media", name))
    Path("media/a.txt").write_bytes(b"\xef\xbb\xbfa kite\r\n")
    status, _, errors = cli("mindspeed", "rows", "pictures", "media", "--output", "out.jsonl")
    assert status == 1 and "b.png: it has no caption" in errors and not Path("out.jsonl").exists()
    assert rewritten(cli, "pictures", "media", "--data.on-error", "skip") == [
        {"prompt": "a kite", "image": "/media/a.png"}
    ]
    assert "out.jsonl exists" in cli("mindspeed", "rows", "pictures", "media", "--output", "out.jsonl")[2]
    Path("out.jsonl").unlink()
    assert [row["prompt"] for row in rewritten(cli, "pictures", "media", "--prompt", "a dog")] == ["a dog"] * 2


def test_embedded_images_keep_their_bytes(cli):
    data = tiny_media.encoded(tiny_media.picture(0))
    pq.write_table(pa.Table.from_pylist([{"image": {"bytes": data, "path": None}, "text": "x"}]), "media/a.parquet")
    (row,) = rewritten(cli, "pictures", "media")
    assert sources.find("image", row["image"], Path(), urls=False).data == data


@pytest.mark.slow
@pytest.mark.parametrize("command", [FSDP2, VLM, SORA, DANCE, DREAMBOOTH, DIFFSYNTH, OCR], ids=lambda x: x[:24])
def test_no_value_of_any_setting_crashes(command):
    program, *words = command.split()
    program = programs.program_of(program)
    rows = [flag_table()[section] for section in programs.SECTIONS[programs.RUNNABLE[program]]]
    names = [name for row in rows for name in row.get("options", ())]
    names += [name for row in rows for text in row["derived"].values() for name in text.split()]
    outcomes = set()
    for name in names:
        for value in ("", "0", "-1", "0.5", "x", "1 2"):
            try:
                given = [*words, f"--{name}", *value.split()]
                flags, _ = entry_points.translate_command(list(map(Word, given)), Invocation(program))
                outcomes |= {each.status for each in flags.translations()}
            except SkyliftError:
                outcomes.add("error")
    assert {"mapped", "error"} <= outcomes
