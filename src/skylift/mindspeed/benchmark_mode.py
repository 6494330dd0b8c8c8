"""Translates --fix-router and --fix-sub-seq-length, with which MindSpeed measures speed on an even workload."""

from typing import Any

from skylift.mindspeed.flags import Flags

OPTIONS = ("moe.fix_router", "data.fix_sub_seq_length")


def add_megatron(flags: Flags, options: dict[str, Any]) -> None:
    peek = flags.peek()
    if "hidden-size" in flags and not peek.integer("num-experts", 0, least=0):
        flags.skip("the model has no experts", "fix-router")
    elif flags.on("fix-router"):
        options["moe.fix_router"] = True
    size = flags.integer("fix-sub-seq-length", -1, least=-1)
    if not 0 < size <= options.get("max_length", size):
        flags.skip("MindSpeed ignores one that is not between 1 and --seq-length", "fix-sub-seq-length")
    elif options["method"] != "pretrain" or not peek.on("reset-attention-mask"):
        flags.skip("MindSpeed reads it only in pretraining with --reset-attention-mask", "fix-sub-seq-length")
    else:
        options["data.fix_sub_seq_length"] = size
        flags.note("Each piece of --fix-sub-seq-length tokens counts its positions from 0, across its documents.")
    _save_nothing(flags, options, "save-interval")


def add_fsdp2(flags: Flags, options: dict[str, Any]) -> None:
    if flags.on("fix-router"):
        options["moe.fix_router"] = True
    _save_nothing(flags, options, "save-steps save-total-limit")


def _save_nothing(flags: Flags, options: dict[str, Any], checkpoint_flags: str) -> None:
    if any(map((options | flags.overrides()).get, OPTIONS)):
        flags.note("This is a benchmark: its loss means nothing, and it saves no checkpoint and no model.")
        flags.skip("a benchmark saves nothing", checkpoint_flags)
        for key in ("checkpoint.every", "checkpoint.keep"):
            options.pop(key, None)
