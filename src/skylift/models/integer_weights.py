"""Linear layers that were published as integers: by compressed-tensors (Kimi-K2.5), by AWQ or by GPTQ.

All three pack codes into int32 words, from the lowest bits up, and a weight is (code - zero) * scale. They differ in
which dim is packed and in what order. They are read here because their libraries cannot give one shard of one tensor,
and AutoAWQ and AutoGPTQ no longer import beside transformers. The tests hold each format to its own library.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skylift.errors import SkyliftError
from skylift.ops.packed import IntegerFormat

METHODS = ("compressed-tensors", "awq", "gptq")
_CODES = (".weight_packed", ".qweight")
_BESIDE_CODES = (
    ".weight_scale",
    ".weight_shape",
    ".weight_zero_point",
    ".weight_g_idx",
    ".qzeros",
    ".scales",
    ".g_idx",
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring codes is in their word


def check(scheme: dict[str, Any]) -> None:
    """Refuse the forms of these methods that are stored in another way, or that need more than the weights."""
    method = scheme["quant_method"]
    if method == "compressed-tensors":
        groups = [x for x in (scheme.get("config_groups") or {}).values() if isinstance(x, dict)]
        forms = {str(x.get("format") or scheme.get("format")) for x in groups or [{}]} - {"pack-quantized"}
        forms |= {"rotated weights"} if scheme.get("transform_config") else set()
        bits = {(x.get("weights") or {}).get("num_bits") for x in groups}
    else:
        form = scheme.get("version", "gemm") if method == "awq" else _gptq_format(scheme)
        forms, bits = {str(form).lower()} - {"gemm", "gptq", "gptq_v2"}, {scheme.get("bits", scheme.get("w_bit"))}
    if odd := forms | {f"{x} bits" for x in bits - ({4} if method == "awq" else {2, 4, 8})}:
        raise SkyliftError(
            f"weights quantised by {method} cannot be read in this form: {min(odd)}. "
            "Use the model's bf16 or fp8 release, or one in packed 4- or 8-bit integers."
        )


def _gptq_format(scheme: dict[str, Any]) -> str:
    return scheme.get("checkpoint_format") or scheme.get("format") or "gptq"


def _unpack(words: Tensor, bits: int, dim: int) -> Tensor:
    """The codes that `words` hold along `dim`, as uint8."""
    codes = words.movedim(dim, -1).contiguous().view(torch.uint8)[..., None] >> torch.arange(
        0, 8, bits, dtype=torch.uint8
    )
    return (codes & 2**bits - 1).flatten(-2).movedim(-1, dim)


@dataclass(frozen=True)
class _Layer:
    codes: Tensor  # [out, in] uint8
    scales: Tensor  # [out, groups]
    zeros: Tensor  # [out, groups] uint8
    group_of: Tensor  # [in] the group of each column


class IntegerWeights:
    """The quantised layers among `stored`, each by the name that its weight would have."""

    def __init__(
        self, stored: Mapping[str, Tensor], shape: Callable[[str], tuple[int, ...]], scheme: dict[str, Any]
    ) -> None:
        self._stored, self._shape, self._scheme, self._method = stored, shape, scheme, scheme.get("quant_method")
        names = stored if self._method in METHODS else ()
        self._layers = {f"{(path := name.rpartition('.')[0])}.weight": path for name in names if name.endswith(_CODES)}
        for path in self._layers.values():
            needed = ("weight_scale", "weight_shape") if self._method == METHODS[0] else ("scales", "qzeros")
            if absent := [part for part in needed if f"{path}.{part}" not in stored]:
                raise SkyliftError(
                    f"the model's files have the codes of {path}, but not its {absent[0]}. Download it again."
                )

    def __contains__(self, name: str) -> bool:
        return name in self._layers

    def plain_name(self, name: str) -> str | None:
        """What a stored tensor would be called without quantisation, or None if it would not be there."""
        weight = f"{name.rpartition('.')[0]}.weight"
        if weight not in self._layers or not name.endswith(_CODES + _BESIDE_CODES):
            return name
        return weight if name.endswith(_CODES) else None

    def shape(self, name: str) -> tuple[int, int]:
        path = self._layers[name]
        if self._method == "compressed-tensors":
            rows, columns = self._stored[f"{path}.weight_shape"].tolist()
            return rows, columns
        words = self._shape(f"{path}.qweight")[0]
        return self._shape(f"{path}.scales")[1], words if self._method == "awq" else words * 32 // self._bits(name)

    def _bits(self, name: str) -> int:
        """From the shapes, since a config may give some layers more bits than others."""
        path = self._layers[name]
        if self._method == "compressed-tensors":
            most = 32 * self._shape(f"{path}.weight_packed")[1] // self.shape(name)[1]
        else:
            most = 32 * self._shape(f"{path}.qzeros")[1] // self._shape(f"{path}.scales")[1]
        if most not in (2, 4, 8):
            raise SkyliftError(f"{path} is stored with {most} bits for each weight. Use a release with 4 or 8.")
        return most

    def _layer(self, name: str) -> _Layer:
        path, bits, (rows, columns) = self._layers[name], self._bits(name), self.shape(name)

        def part(suffix: str) -> Any:
            return self._stored.get(f"{path}.{suffix}")

        if self._method == "compressed-tensors":
            codes, scales, zeros = (
                _unpack(part("weight_packed"), bits, 1),
                part("weight_scale"),
                part("weight_zero_point"),
            )
            scales, group_of = scales.view(len(scales), -1).expand(rows, -1), part("weight_g_idx")
            zeros = (
                torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
                if zeros is None
                else _unpack(zeros, bits, 0)
            )
        elif self._method == "awq":
            codes, zeros = (
                _unpack(part(x), 4, 1).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
                for x in ("qweight", "qzeros")
            )
            scales, group_of = part("scales").T, None
        else:
            codes, zeros = _unpack(part("qweight"), bits, 0).T, _unpack(part("qzeros"), bits, 1).T
            if _gptq_format(self._scheme) == "gptq":  # The first version of the format stores each zero less one.
                zeros = (zeros + 1) & 2**bits - 1
            scales, group_of = part("scales").T, part("g_idx")
        if group_of is None or group_of.min() < 0:
            size = self._scheme.get("group_size") or -1
            group_of = torch.arange(columns) // (size if size > 0 else -(-columns // scales.shape[1]))
        return _Layer(codes[:rows, :columns], scales, zeros[:rows], group_of.long())

    def dequantised(self, name: str) -> Tensor:
        """In the type of the scales, as the libraries give it."""
        layer = self._layer(name)
        dtype, group_of = layer.scales.dtype, layer.group_of
        return (layer.codes.to(dtype) - layer.zeros.to(dtype)[:, group_of]) * layer.scales[:, group_of]

    def format(self, name: str) -> IntegerFormat | None:
        """How `part` gives this weight, or None if it cannot: it has 2 bits, or groups that are not equal runs."""
        path, bits, columns = self._layers[name], self._bits(name), self.shape(name)[1]
        is_own = self._method == "compressed-tensors"
        scales = self._stored[f"{path}.weight_scale"] if is_own else self._stored[f"{path}.scales"].T
        groups, order = scales.shape[-1], self._stored.get(f"{path}.weight_g_idx" if is_own else f"{path}.g_idx")
        if bits == 2 or columns % (2 * groups) or (order is not None and bool((order.diff() < 0).any())):
            return None
        return IntegerFormat(bits, groups, scales.dtype, not is_own or f"{path}.weight_zero_point" in self._stored)

    def part(self, name: str, part: str) -> Tensor:
        """One of the parts of `ops.packed`."""
        tensor = getattr(self._layer(name), part)
        return tensor[:, ::2] * 16 + tensor[:, 1::2] if part == "codes" and self._bits(name) == 4 else tensor
