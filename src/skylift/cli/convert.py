"""`skylift convert`."""

import argparse
from pathlib import Path

from skylift.cli.flags import Command, at_least
from skylift.console import say
from skylift.engine import preflight
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints.request import Request

_SIZES = {
    "tp": "Tensor-parallel size.",
    "pp": "Pipeline-parallel size.",
    "vpp": "Virtual stages on each pipeline rank.",
    "ep": "Expert-parallel size.",
    "etp": "Tensor-parallel size of the experts. Default: --tp.",
}
_SWITCHES = {
    "dualpipev": "Place the stages for MindSpeed's DualPipeV schedule.",
    "grouped-gemm": "For --moe-grouped-gemm: a rank's experts in one tensor.",
    "tp-extend-ep": "For --moe-tp-extend-ep: tensor ranks hold different, whole experts.",
    "mla-mm-split": "For --mla-mm-split: latent attention's two up projections as four.",
    "transformer-engine": "For --transformer-impl transformer_engine.",
}


def main(arguments: list[str], summary: str) -> None:
    parser = Command("convert", summary, "%(prog)s --model SOURCE --output DIR [options]")
    parser.argument_default = argparse.SUPPRESS
    add, sources = parser.add_argument, "A Hugging Face model, an adapter, a Megatron folder, a run or its checkpoint."
    add("--model", required=True, metavar="SOURCE", help=sources)
    add("--output", required=True, type=Path, metavar="DIR", help="A new folder.")
    add("--to", choices=("hf", "megatron"), help="Default: megatron for a whole model or with a layout, else hf.")
    add("--config", metavar="HF_FOLDER", help="The config and tokenizer, for a Megatron folder that has none.")
    add("--lora", type=Path, metavar="DIR", help="A Megatron folder with only an adapter, to merge into --model.")
    add("--weights-only", action="store_true", help="Leave the step count, data position and optimizer behind.")
    add("--keep-adapter", action="store_true", help="Export a LoRA run's checkpoint as an adapter, not merged.")
    types = "Type of the weights, from an adapter or a run. Default: for a merge, that of the adapter's model."
    add("--export-dtype", choices=("auto", "fp32", "bf16", "fp16"), help=types)
    add("--allow-pickle", action="store_true", help="Load pytorch_model.bin weights, which are a pickle.")
    add = parser.add_argument_group("the Megatron layout to write").add_argument
    for name, text in _SIZES.items():
        add(f"--{name}", type=at_least(1), metavar="N", help=text)
    add("--pp-layers", type=at_least(0), nargs="+", metavar="N", help="Layers in each stage. Default: as many in all.")
    add("--noop-layers", type=at_least(0), nargs="+", metavar="N", help="Places for MindSpeed's empty layers.")
    add("--mtp-layers", type=at_least(0), metavar="N", help="Multi-token prediction's layers to keep. Default: all.")
    for name, text in _SWITCHES.items():
        add(f"--{name}", action="store_true", help=text)
    given = vars(parser.parse_args(arguments))
    output = given["output"] = given["output"].expanduser().resolve()
    if output.is_file() or any(output.glob("*")):
        raise SkyliftError(f"--output {output} already exists. Remove it, or choose another.")
    preflight.check_output(output)
    if "lora" in given:
        given["lora"] = given["lora"].expanduser()
    request = Request(**{name: given.pop(name) for name in Request.__dataclass_fields__ if name in given})
    layout = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    if request.to == "hf":  # a size of 1 says nothing, so it is no error there
        layout = {name: x for name, x in layout.items() if not (name in ("tp", "pp", "vpp", "ep") and x == 1)}
    say(request.direction(request.target(layout)))

    from skylift.mindspeed.checkpoints.convert import convert

    convert(request, layout)
