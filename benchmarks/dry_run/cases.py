"""The steps that the dry run traces."""

from dataclasses import dataclass, field, replace

import synthetic


@dataclass(frozen=True)
class Case:
    model: str
    cards: int = 1
    options: dict = field(default_factory=dict)  # Skylift's own
    length: int = 4096  # of a sample
    tokens: int = 16384  # for each card and step, with a shared prefix counted once
    prefix: int = 0  # tokens that the samples of a group of 32 have in common
    layers: int | None = None  # fewer than the model has, where the whole would show nothing more
    kind: str = "training"  # the module of this package that traces it
    targets: dict = field(default_factory=dict)  # for a figure, its (least, most) or its value

    @property
    def config(self):
        return synthetic.model_config(self.model, self.layers)


_LORA = {"lora.rank": 16}
_WORKLOADS = {
    "dense": Case("8B", layers=4),
    "moe": Case("30B-A3B", layers=4),
    "lora": Case("8B", options=_LORA, layers=4),
    "moe-lora": Case("30B-A3B", options=_LORA, layers=4),
    "prefix": Case("8B", length=4352, prefix=4096, tokens=12288, layers=4),
    "fp8": Case("8B", options={"precision": "fp8"}, layers=4),
}
_AXES = {
    "fsdp": {},
    "tp": {"parallel.tp": 8},
    "async-tp": {"parallel.tp": 8, "parallel.async_tp": True},
    "cp": {"parallel.cp": 8},
    "pp": {"parallel.pp": 2},
    "ep": {"parallel.ep": 8},
}

# Each workload at four layers, alone and on each axis of eight cards.
CASES = _WORKLOADS | {
    f"{name}-{axis}": replace(case, cards=8, options=case.options | options)
    for name, case in _WORKLOADS.items()
    for axis, options in _AXES.items()
    if (axis != "ep" or name.startswith("moe"))
    and (axis != "async-tp" or name == "dense")
    and (name, axis) != ("fp8", "tp")
}
_BF16_STATES = {"optim.states": "bf16", "optim.gradients": "bf16"}
_FITS = {"peak_gib": (0, 74)}  # An 80 GB card has 79.2 GiB, of which CUDA and NCCL take some.
CASES |= {
    "selective": replace(CASES["dense"], options={"memory.recompute": "selective"}),
    "moe-selective": replace(CASES["moe"], options={"memory.recompute": "selective"}),
    "other-ops": Case("8B", kind="check"),
    # Whole models, with the memory options that Skylift picks.
    "0.6B": Case("0.6B"),
    "4B": Case("4B", targets=_FITS),
    "4B-bf16-states": Case("4B", options=_BF16_STATES, targets=_FITS),
    "8B-lora": Case("8B", options=_LORA, targets=_FITS),
    "8B-fsdp": Case("8B", 8, targets=_FITS | {"mfu": (0.55, 1)}),
    "8B-fsdp-baseline": Case("8B", 8, {"recompute": False, "micro_tokens": 8192}, kind="baseline", targets=_FITS),
    "8B-fsdp-8k": Case("8B", 8, length=8192, targets=_FITS | {"recompute": "none"}),
    "8B-decode": Case("8B", length=1024, prefix=512, kind="decode", targets={"bytes_over_least": (1, 1.3)}),
    "30B-fsdp": Case("30B-A3B", 8, targets=_FITS | {"mfu": (0.3, 1)}),
    "30B-fsdp-baseline": Case("30B-A3B", 8, {"recompute": True, "micro_tokens": 16384}, kind="baseline"),
    "30B-ep": Case("30B-A3B", 8, {"parallel.ep": 8}, targets=_FITS),
    "30B-lora": Case("30B-A3B", options=_LORA, targets=_FITS),
}
# Every workload and every axis once, and the cases with a target for speed or recomputation.
IN_CI = ["30B-fsdp", "30B-fsdp-baseline", "30B-lora", "moe-lora-ep", "8B-fsdp", "8B-fsdp-baseline", "8B-fsdp-8k"]
IN_CI += ["8B-decode", "dense-async-tp", "lora-pp", "prefix-cp", "prefix-fsdp", "fp8-fsdp", "other-ops"]
