"""convert_ckpt.py and convert_ckpt_v2.py, as the arguments of `skylift convert`."""

from pathlib import Path

from skylift.errors import SkyliftError
from skylift.mindspeed import layout, model
from skylift.mindspeed.checkpoints import is_megatron
from skylift.mindspeed.checkpoints.folder import DESCRIPTION
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Setting, Translation
from skylift.models.source import read_json

_FORMS = {"moe-grouped-gemm": "--grouped-gemm", "moe-tp-extend-ep": "--tp-extend-ep", "mla-mm-split": "--mla-mm-split"}


def job(flags: Flags, setting: Setting) -> list[Translation]:
    source, target, back = flags.required("load-dir"), flags.required("save-dir"), "mcore2hf" in setting.entry
    to = flags.choice("save-model-type", {"hf": "hf", "mg": "megatron"}, "hf" if back else "mg")
    megatron = flags.choice("load-model-type", {"hf": False, "mg": True}, "mg" if back else "hf")
    homes, adapter = (
        [flags.text("hf-cfg-dir"), flags.text("hf-dir"), model.tokenizer_folder(flags)],
        flags.text("lora-load"),
    )
    if Path(adapter, "run.json").expanduser().exists() and adapter:  # which knows its own base
        source, adapter = adapter, ""
    megatron = is_megatron(source) if Path(source).expanduser().exists() else megatron
    if to == "hf" and (setting.entry == "convert_ckpt.py" or _config(target).exists()):
        homes, target = [*homes, target], str(Path(target, "mg2hf"))
        if setting.entry != "convert_ckpt.py":
            flags.change(f"--save-dir holds a model, which is kept. The new one goes to {target}.")
    words = ["--model", source, "--output", target, "--to", to, *["--lora", adapter] * bool(adapter)]
    homes = [home for home in homes if home and (_config(home).exists() or not setting.running)]
    if megatron and homes:
        words += ["--config", homes[0]]
    else:
        flags.skip("the source has its own config", "hf-cfg-dir hf-dir tokenizer-model")
    if flags.on("save-lora-to-hf"):
        words += ["--keep-adapter"]
        if megatron:
            flags.refuse("save-lora-to-hf", "an adapter of Megatron can only be merged")
    if to == "megatron":
        own = [str(Path(source, name)) for name in ("", DESCRIPTION, "model")]
        return [Translation("convert", {}, (*words, *_layout(flags), *_stages(flags, homes + own, setting)))]
    if megatron:  # the converter does not record these two
        words += _sizes(flags, {"etp": "expert-tensor-parallel-size"}) + ["--tp-extend-ep"] * flags.on(
            "moe-tp-extend-ep"
        )
    flags.set_aside("convert", "a Hugging Face model is whole, and a checkpoint's files say how it was divided")
    return [Translation("convert", {}, tuple(words))]


def _config(folder: str) -> Path:
    return Path(folder, "config.json").expanduser()


def _sizes(flags: Flags, names: dict[str, str]) -> list[str]:
    return [word for ours, name in names.items() if name in flags for word in (f"--{ours}", str(flags.count(name)))]


def _layout(flags: Flags) -> list[str]:
    names = {f"{axis[0]}p": f"target-{axis}-parallel-size" for axis in ("tensor", "pipeline", "expert")}
    words = _sizes(flags, names | {"etp": "expert-tensor-parallel-size"})
    words += [ours for name, ours in _FORMS.items() if flags.on(name)]
    words += flags.choice("transformer-impl", {"local": [], "transformer_engine": ["--transformer-engine"]}, "local")
    words += flags.choice("schedules-method", {"1f1b": [], "dualpipev": ["--dualpipev"]}, "1f1b")
    return [*words, "--mtp-layers", str(flags.count("mtp-num-layers", 0, 0))]


def _stages(flags: Flags, homes: list[str], setting: Setting) -> list[str]:
    sizes, empty, total = flags.numbers("num-layer-list"), flags.numbers("noop-layers"), flags.count("num-layers")
    words = [*["--pp-layers"] * bool(sizes), *map(str, sizes), *["--noop-layers"] * bool(empty), *map(str, empty)]
    if "num-layers-per-virtual-pipeline-stage" not in flags:
        flags.skip("the source's own files say it", "num-layers")
        return words
    if files := [file for file in map(_config, homes) if file.is_file()]:
        total = total or int(read_json(files[0]).get("num_hidden_layers", 0)) + len(empty)
    if total:
        return [
            *words,
            "--vpp",
            str(layout.virtual_stages(flags, total, flags.count("target-pipeline-parallel-size", 1))),
        ]
    if setting.running:
        raise SkyliftError("no config.json says how many layers the model has. Give --hf-cfg-dir.")
    size = flags.count("num-layers-per-virtual-pipeline-stage")
    flags.change(f"The model cannot be read here. For N, put its layers, the empty ones too, over {size} times --pp.")
    return [*words, "--vpp", "N"]
