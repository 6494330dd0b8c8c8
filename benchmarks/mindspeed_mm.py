"""What Skylift makes of the training scripts in a checkout of MindSpeed-MM. No shell runs them.

python benchmarks/mindspeed_mm.py CHECKOUT [--parts table steps] [--only PATTERN]

The steps take the tests' tiny models, some of whose processors need torchvision, and Fun-ASR's torchaudio.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import math
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import transformers
import yaml

from skylift.cli.main import run
from skylift.config.values import build, flatten
from skylift.console import quiet_libraries
from skylift.errors import SkyliftError
from skylift.mindspeed.translate import UNFINISHED, render, training_commands, translate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

# A training script is found by its name, so that one which the translator does not recognise is counted too.
TRAINS = r"(finetune|pretrain|posttrain|train)[^/]*\.sh$|_grpo\.sh$"
# Each size that is checked against the model, the layout of one process, and what a CPU has nowhere to offload to.
UNSET = r".*(parallel-size|num-layers|hidden-size|num-attention-heads|num-heads|ffn-dim|blocks-depth)$|swap-|.*offload$"
LANGUAGE_MODELS = {"qwen2_5_omni": "qwen2_5_omni_thinker", "qwen3_omni_moe": "qwen3_omni_moe_thinker"}
LANGUAGE_MODELS["internvl"] = "internvl3_5"
VERL_MODELS = {"mistral": "mistral3", "qwen2.5vl": "qwen2_5_vl", "qwen3vl": "qwen3_vl"}
# The tests' tiny pipeline for a script: the first whose pattern is in its path.
PIPELINES = {
    "vace/A14B": "vace22", "vace/": "vace", "wan2.2/5B": "wan22_5b", "wan2.2.*i2v": "wan22_i2v", "wan2.2": "wan22",
    "wan2.1.*i2v": "wan_i2v", "wan2.1": "wan", "hunyuan.*i2v": "hunyuan15_i2v", "hunyuan": "hunyuan15", "ltx2": "ltx2",
    "kontext": "kontext", "flux2": "flux2", "flux": "flux", "qwen_image_edit": "qwen_edit", "qwen_image": "qwen",
    "sd3": "sd3", "sdxl": "sdxl",
}  # fmt: skip


def fault_of(flags):
    if refused := [f"{flag.spelling} ({why})" for flag, status, why in flags.translations() if status == "refused"]:
        return "refused: " + "; ".join(refused)
    unfinished = [note for note in flags.notes if note.startswith(UNFINISHED)]
    takes_model = any("for para in" in path.read_text() for path in files_of(flags))  # as the script's own argument
    return "" if not unfinished or (takes_model and "--model is required" in unfinished[0]) else unfinished[0]


def files_of(flags):
    return {Path(flag.location.rpartition(", line")[0]) for flag, _, _ in flags.translations() if flag.location}


def unaccounted(flags):
    """The settings of the script's YAML and JSON files that the translation says nothing of, found by plain parsing."""

    def leaves(value, name=""):
        if not isinstance(value, dict):
            return [name]
        return [leaf for key, x in value.items() for leaf in leaves(x, f"{name}.{key}".lstrip("."))]

    mentioned = {flag.spelling for flag, _, _ in flags.translations()}
    files = [path for path in files_of(flags) if path.suffix != ".sh"]
    parsed = [(json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text()) for path in files]
    return {leaf for values in parsed for leaf in leaves(values)} - mentioned


def table(only):
    paths = sorted(x for top in ("examples", "tests/st") for x in Path(top).rglob("*.sh") if re.search(TRAINS, str(x)))
    results, statuses, dropped, counts = {}, Counter(), {}, Counter()
    print("| script | result |\n|---|---|")
    for path in (x for x in paths if re.search(only, str(x))):  # any error but Skylift's own is a crash, and ends this
        try:
            ((flags, translations),) = translate(path)
            fault = fault_of(flags)
        except SkyliftError as error:
            fault = "refused: " + re.sub(r"^(\S+, line \d+: )+", "", str(error))
        counts[path.parts[0], "refused" if fault else "translated"] += 1
        if not fault:
            printed = yaml.safe_load(render(flags, translations, path))
            options = build(flatten({key: x for key, x in printed.items() if key not in flags.left_open}))
            blanks = [*flags.left_open, *["model"] * (not options.model)]
            result = f"{options.method} of {translations[0].model_type or path.parent.name}"
            result += f", with {' and '.join(blanks)} to fill in" * bool(blanks)
            results[path] = flags, translations[0]
            statuses.update(status for _, status, _ in flags.translations())
            dropped |= {path: lost} if (lost := unaccounted(flags)) else {}
        print(f"| {path} | {fault or result} |")
    print("\n" + ", ".join(f"{count} in {top}/ {result}" for (top, result), count in sorted(counts.items())))
    print(f"Settings of those translated: {dict(statuses)}. Dropped in silence: {dropped or 'none'}\n")
    return results


def save_fun_asr(folder):
    """The tests have none, since its feature extractor needs torchaudio."""
    import tiny_media

    if not importlib.util.find_spec("torchaudio"):
        raise SkyliftError("needs torchaudio")
    like, sizes = tiny_media.processor("qwen3_asr"), {"intermediate_size": 8, "num_attention_heads": 2}
    ear = transformers.FunAsrNanoFeatureExtractor(feature_size=8)
    transformers.FunAsrNanoProcessor(ear, like.tokenizer, like.chat_template, "<|AUDIO|>").save_pretrained(folder)
    config = transformers.FunAsrNanoConfig(
        text_config=dict(tiny_media.FAMILIES["qwen3_asr"][0]["text_config"]),
        audio_config=sizes
        | {"num_mel_bins": 8, "hidden_size": 16, "num_hidden_layers": 3, "num_timestamp_prediction_layers": 1},
        adaptor_config=sizes | {"hidden_size": 32, "projector_hidden_size": 16},
        audio_token_id=tiny_media.AUDIO,
    )
    transformers.FunAsrNanoForConditionalGeneration(config).save_pretrained(folder)


def save_clip(folder):
    """A tiny stand-in for HPSv2."""
    import tiny

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": tiny.VOCABULARY, "eos_token_id": 2},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    eyes = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    transformers.CLIPProcessor(eyes, tiny.tokenizer()).save_pretrained(folder)
    return folder


def write_chats(folder, family):
    """Rows in the layout of the family's own example, and the settings that name them."""
    import tiny
    import tiny_media

    (media := folder / "media").mkdir()
    image, sound = (tiny_media.write_media(media, kind, 0)[0] for kind in ("image", "audio"))
    turns = [{"role": "user", "content": "<image>what is it"}, {"role": "assistant", "content": "a kite"}]
    row = {"messages": turns, "images": [image]}
    if family == "internvl":
        row = {
            "image": image,
            "conversations": [{"from": "human", "value": "what"}, {"from": "gpt", "value": "a kite"}],
        }
    elif family == "qwen3_asr":
        row = {"audio": sound, "text": "language English<asr_text>a kite"}
    elif family == "fun_asr_nano":
        row = {"messages": [turns[0] | {"content": f"<|startofspeech|>!{media / sound}<|endofspeech|>"}, turns[1]]}
    elif family == "deepseek_ocr2":
        turns = [{"role": "<|User|>", "content": "Free OCR.", "images": [image]}, turns[1] | {"role": "<|Assistant|>"}]
        row = {"conversations": turns}
    file = tiny.write_rows(folder / "rows.jsonl", [row] * 2)
    files = "dataset.dataset dataset.data-path data-path data.train-data-set-list data.valid-data-set-list"
    return dict.fromkeys(files.split(), file) | dict.fromkeys(
        ("dataset.dataset-dir", "dataset.data-folder", "data-dir"), media
    )


def write_pictures(folder, flags, translation):
    """Likewise for a generator."""
    import tiny
    import tiny_media

    (media := folder / "media").mkdir()
    for seed in range(2):
        tiny_media.picture(seed, 32, 32).save(media / f"{seed}.png")
        (media / f"{seed}.txt").write_text("a kite")
        tiny_media.write_video(
            media / f"{seed}.mov", np.stack([tiny_media.picture(seed + n, 32, 32) for n in range(9)])
        )
    row, listing = {"path": "0.mov", "cap": "a kite", "num_frames": 9, "fps": 2}, folder / "dataset.json"
    if translation.options["method"] == "flow-grpo":
        row = {"caption": "a kite"}
    elif translation.options["method"] == "diffusion-dpo":
        row = {"file": "0.mov", "file_rejected": "1.mov", "captions": "a kite"}
    elif translation.model_type == "wan_vace":
        row = {"video": "0.mov", "cap": "a", "src_video": "1.mov", "src_ref_images": ["0.png"], "src_video_mask": None}
    elif translation.model_type == "ltx2":
        import tiny_diffusion

        random = np.random.default_rng(0)
        frames = random.integers(0, 256, (9, 32, 32, 3), dtype=np.uint8)
        tiny_diffusion.write_clip(media / "loud.mov", frames, random.integers(-9000, 9000, (2, 6000), dtype=np.int16))
        row = {"caption": "a kite", "media_path": "media/loud.mov"}
    elif "dataset-metadata-path" in flags:
        row = {"prompt": "a kite", "image": "0.png", "edit_image": "1.png"}
    elif "caption-column" in flags and "pretrain" not in flags.invocation.program:
        names = [
            flags[x].text if x in flags else "image" for x in ("cond-image-column", "image-column", "caption-column")
        ]
        tiny.write_rows(media / "metadata.jsonl", [dict(zip(names, ("1.png", "0.png", "a kite"), strict=True))] * 2)
    listing.write_text(json.dumps([row] * 2))
    (folder / "data.txt").write_text(f"{media},{listing}\n")
    is_listed = "dataset.data-storage-mode" in flags
    paths = {"dataset.data-path": folder / "data.txt" if is_listed else listing, "dataset-metadata-path": listing}
    paths |= dict.fromkeys(("dataset.data-folder", "dataset-base-path", "dataset-name", "instance-data-dir"), media)
    return paths | {"dataset.dataset-dir": folder / ".precomputed"}


def step(path, flags, translation, folder):
    """The metrics of one step of the script's own command, on a tiny model, a few rows and one process."""
    ((_, program, arguments),) = training_commands(path)
    words = ["--model", folder / "model", "--output", folder / "run", "--steps", 1, "--batch-size", 2]
    if translation.options["method"] == "sft":
        import tiny_media

        if translation.model_type == "fun_asr_nano":
            save_fun_asr(folder / "model")
        else:
            tiny_media.save(folder / "model", LANGUAGE_MODELS.get(translation.model_type, translation.model_type))
        settings = write_chats(folder, translation.model_type)
        words += ["--data.workers", 1]
    else:
        import tiny_diffusion
        from plain_diffusion import CASES

        tiny_diffusion.save(folder / "model", pipeline_of(path))
        if "diffusion.denoiser" in translation.options:  # the script's boundary, in place of the tiny pipeline's
            index, ratio = folder / "model/model_index.json", 0.875 if "/t2v/" in str(path) else 0.9
            index.write_text(json.dumps(json.loads(index.read_text()) | {"boundary_ratio": ratio}))
        settings = write_pictures(folder, flags, translation)
        words += ["--diffusion.resolution", CASES[pipeline_of(path)].side] + ["--diffusion.frames", 9] * (
            "diffusion.frames" in translation.options
        )
    if translation.options["method"] == "flow-grpo":
        settings |= {"model.reward.ckpt-dir": save_clip(folder / "reward"), "sampling-steps": 4}
    settings = {name: "null" for name in flags.matching("*") if re.match(UNSET, name)} | settings
    settings["global-batch-size"] = 2
    settings = {name: value for name, value in settings.items() if name in flags and not name.startswith("torchrun.")}
    words = [*(word.text for word in arguments), *(f"--{name}={value}" for name, value in settings.items()), *words]
    return first_step(["mindspeed", program.text, *words], folder)


def verl_step(path, flags, translation, folder):
    """veRL's scripts are only translated, so this trains on the printed config."""
    import tiny
    import tiny_media

    tiny_media.save(folder / "model", VERL_MODELS[path.parent.name])
    row = {"prompt": [{"role": "user", "content": "<image>1+1"}], "reward_model": {"ground_truth": "2"}}
    rows = tiny.write_rows(
        folder / "rows.jsonl", [row | {"images": [tiny_media.write_media(folder, "image", 0)[0]]}] * 2
    )
    (folder / "job.yaml").write_text(render(flags, [translation], path))
    (folder / "reward.py").write_text("def score(solution_str):\n    return sum(map(ord, solution_str)) % 7\n")
    words = f"""--model {folder}/model --output {folder}/run --data {rows} --eval-data {rows} --steps 1 --batch-size 2
        --nproc 1 --parallel.cp 1 --rl.mini-batches 1 --rl.max-new-tokens 8 --rl.reward {folder}/reward.py:score"""
    return first_step(["train", folder / "job.yaml", *words.split()], folder)


def first_step(command, folder):
    with contextlib.redirect_stderr(said := io.StringIO()):
        if run(list(map(str, command))):
            raise SkyliftError(said.getvalue().partition("skylift: error: ")[2].strip())
    return json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[0])


def pipeline_of(path):
    return next(name for pattern, name in PIPELINES.items() if re.search(pattern, str(path)))


def steps(results):
    """One script of each kind: by family, program, use of LoRA, and denoiser."""
    kinds = {}
    for path, (flags, translation) in sorted(results.items(), key=lambda item: "mindspore" in item[0].parts):
        options = translation.options
        if not translation.model_type:
            kinds.setdefault((VERL_MODELS[path.parent.name], "veRL"), path)
        elif path.parts[0] == "examples":
            family = translation.model_type if options["method"] == "sft" else pipeline_of(path)
            choices = [options.get(f"diffusion.{key}") for key in ("denoiser", "image_to_video", "audio")]
            kinds.setdefault((family, flags.invocation.program, "lora.rank" in options, *choices), path)
    taken = 0
    for (family, *_), path in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SKYLIFT_CACHE"] = folder
            try:
                logged = (step if results[path][1].model_type else verl_step)(path, *results[path], Path(folder))
                loss, norm = logged["loss"], logged["grad_norm"]
                taken += math.isfinite(loss) and 0 < norm < math.inf
                print(f"{family:18}{path}: loss {loss:.4f}, gradient norm {norm:.3g}", flush=True)
            except SkyliftError as error:
                print(f"{family:18}{path}: {error}", flush=True)
    print(f"{taken} of {len(kinds)} shrunk scripts took a step, of {len({kind[0] for kind in kinds})} tiny models")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--parts", nargs="+", choices=("table", "steps"), default=("table", "steps"))
    parser.add_argument("--only", default="", metavar="PATTERN", help="Only the scripts whose path has this.")
    options = parser.parse_args()
    quiet_libraries()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.chdir(options.checkout)
    with contextlib.redirect_stdout(sys.stdout if "table" in options.parts else io.StringIO()):
        results = table(options.only)
    if "steps" in options.parts:
        steps(results)


if __name__ == "__main__":
    main()
