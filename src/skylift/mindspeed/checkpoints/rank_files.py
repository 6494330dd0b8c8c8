"""Opens the rank files of a Megatron checkpoint, and works out its parallel layout. No tensor is read."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import RANK_FILE, TRACKER, pickles
from skylift.mindspeed.checkpoints.pickles import LazyTensor, StateDict
from skylift.mindspeed.checkpoints.torch_dist import COMMON, TorchDistCheckpoint

_NOT_WEIGHTS = ("_extra_state", "inv_freq", "local_tokens_per_expert")
_AXES = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")


@dataclass(frozen=True)
class Rank:
    file: Path
    tp: int
    pp: int
    ep: int
    chunks: list[StateDict]  # one for each virtual pipeline stage
    optimizer: Any


class MegatronCheckpoint:
    def __init__(self, path: Path) -> None:
        self.folder = _iteration_folder(path)
        is_torch_dist = (self.folder / COMMON).is_file() and not any(self.folder.glob("mp_rank_*"))
        files: dict[tuple[int, ...], Path] = {(0,): self.folder / COMMON} if is_torch_dist else _rank_files(self.folder)
        saved = {
            indices: (file, _load_whole(file) if is_torch_dist else _load(file)) for indices, file in files.items()
        }
        _, first = next(iter(saved.values()))
        self.args: dict[str, Any] = getattr(first.get("args"), "fields", {})
        if is_torch_dist:  # The layout that it was saved in has left no mark.
            self.args |= {"moe_tp_extend_ep": False} | {f"{axis}_parallel_size": 1 for axis in _AXES}
        self.iteration: int = first["iteration"] if isinstance(first.get("iteration"), int) else 0
        # mp_rank_00_001 may be a second pipeline stage, or a second group of experts.
        has_pp = self.int_arg("pipeline_model_parallel_size", 1 if _has_final_norm(first.get("model", {})) else 2) > 1
        self.ranks = []
        for indices, (file, contents) in saved.items():
            tp, pp, ep, *_ = (*indices, 0, 0) if has_pp or len(indices) == 3 else (indices[0], 0, *indices[1:], 0)
            if contents.get("iteration") != first.get("iteration"):
                raise SkyliftError(f"{file} is of another step than the other ranks' files. Copy it again.")
            self.ranks.append(Rank(file, tp, pp, ep, _chunks(contents, file), contents.get("optimizer")))
        self.tp = max(self.int_arg("tensor_model_parallel_size"), *(rank.tp + 1 for rank in self.ranks))
        self.pp = max(self.int_arg("pipeline_model_parallel_size"), *(rank.pp + 1 for rank in self.ranks))
        self.ep = max(self.int_arg("expert_model_parallel_size"), *(rank.ep + 1 for rank in self.ranks))
        if absent := set(range(self.pp)) - {rank.pp for rank in self.ranks}:
            raise SkyliftError(f"{self.folder} lacks pipeline stage {min(absent)}. Copy the files of every machine.")
        # With DualPipeV the layers run down the ranks and back up them, so the first rank also ends the model.
        dualpipev = self.pp > 1 and _has_final_norm(self.ranks[0].chunks[-1])
        self.stages = [  # (pipeline rank, chunk), in the order of the layers
            (self.pp - 1 - pp if dualpipev and chunk else pp, chunk)
            for chunk in range(len(self.ranks[0].chunks))
            for pp in range(self.pp)
        ]

    def has_tensor(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for rank in self.ranks for chunk in rank.chunks for name in chunk)

    def complete_args(self, given: dict[str, Any]) -> None:
        """One of MindSpeed's converters saves no args, and grouped experts have one size however they are sharded."""
        if given and self.args:
            raise SkyliftError(f"--etp and --tp-extend-ep have no effect here: {self.folder} records its own layout.")
        self.args = self.args or given
        if not self.args and self.tp > 1 and self.has_tensor(r"experts\.weight1$"):
            raise SkyliftError(
                f"{self.folder} does not record how its experts are divided. Convert it with --to hf and "
                f"--tp-extend-ep if it was made with --moe-tp-extend-ep, and otherwise with --to hf --etp {self.tp}."
            )

    def int_arg(self, name: str, default: int = 0) -> int:
        value = self.args.get(name)
        return value if isinstance(value, int) and value > 0 else default


def _iteration_folder(folder: Path) -> Path:
    if not (tracker := folder / TRACKER).is_file():
        return folder
    text = tracker.read_text(errors="replace").strip()
    if not (text == "release" or text.isdecimal()):
        raise SkyliftError(f"{tracker}:1 should be a step or `release`. Repair it, or name an iter_ folder.")
    latest = folder / (text if text == "release" else f"iter_{int(text):07}")
    if not latest.is_dir():
        raise SkyliftError(f"{tracker}:1 names {latest.name}, which is not there. Name another iter_ folder.")
    return latest


def _rank_files(iteration: Path) -> dict[tuple[int, ...], Path]:
    """By the indices in their folders' names."""
    folders = [path for path in iteration.iterdir() if re.fullmatch(r"mp_rank(_\d+){1,3}", path.name)]
    if not folders:
        raise SkyliftError(f"{iteration} has no mp_rank_ folders. Copy them there from every machine.")
    return dict(sorted((tuple(map(int, path.name.split("_")[2:])), path / RANK_FILE) for path in folders))


def _has_final_norm(state: dict[str, Any]) -> bool:
    return any(re.match(r"(decoder\.)?final_layernorm\.", str(name)) for name in state)


def _load(file: Path) -> dict[str, Any]:
    saved = pickles.load(file)
    model = saved.get("model", saved.get("model0")) if isinstance(saved, dict) else None
    if not isinstance(model, dict):
        raise SkyliftError(f"{file} holds no model. Name a checkpoint that Megatron or MindSpeed saved.")
    if "language_model" in model:
        raise SkyliftError(f"{file} is of Megatron's legacy models. Skylift reads those of --use-mcore-models.")
    return saved


def _load_whole(common: Path) -> dict[str, Any]:
    """A torch_dist checkpoint, as the file of a single rank would be."""
    saved, tensors = pickles.load(common), TorchDistCheckpoint(common.parent)
    fields = saved if isinstance(saved, dict) else {}
    return fields | {"model": tensors.weights, "optimizer": tensors if tensors.has_optimizer else None}


def _chunks(saved: dict[str, Any], file: Path) -> list[StateDict]:
    keys = ["model"] if "model" in saved else [key for n in range(len(saved)) if (key := f"model{n}") in saved]
    chunks = [{n: x for n, x in saved[key].items() if x is not None and not n.endswith(_NOT_WEIGHTS)} for key in keys]
    if others := [name for chunk in chunks for name, tensor in chunk.items() if not isinstance(tensor, LazyTensor)]:
        raise SkyliftError(f"{file}: {others[0]} is not a plain tensor. Save the checkpoint in bf16, fp16 or fp32.")
    return chunks
