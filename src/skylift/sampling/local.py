"""The built-in engine. It runs the model that is trained, or a replica of it, through the same attention seam."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from skylift.data.media.processor import Processor
from skylift.devices import Device
from skylift.models import hf_compat
from skylift.models.decoder import Decoder
from skylift.ops import linear_cpu
from skylift.ops.forest import Forest, Segment
from skylift.ops.graphs import Graphs
from skylift.ops.precision import autocast_to
from skylift.sampling import fallback, gumbel
from skylift.sampling.base import Completion, Request, SamplingParams
from skylift.sampling.kv_cache import Attention, Cache, Extent
from skylift.sampling.prompts import Prompts
from skylift.sampling.scheduler import Group, Running, Schedule

_CACHE_SHARE = 0.4  # of free memory
_PREFILL_TOKENS = 8192  # in one pass, unless one prompt is longer
_FIRST_LENGTH = 256


class LocalSampler:
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Any,
        processor: Processor | None,
        device: Device,
        dtype: torch.dtype,
        graphs: bool,
    ) -> None:
        self._processor = processor
        self.decoder, self._tokenizer, self._device, self._dtype = decoder, tokenizer, device, dtype
        self._graphed = graphs and Graphs.available(device.api)
        self.most_samples = 64 if device.is_host else 256  # more at a time are no faster

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        state = self.decoder.model.state_dict()
        for name, tensor in weights:
            state[name].copy_(tensor)

    @torch.no_grad()
    def generate(
        self, requests: list[Request], sampling: SamplingParams, watch: Callable[[Completion], None] = lambda _: None
    ) -> list[list[Completion]]:
        """`watch` sees each completion after each of its tokens."""
        if not requests:
            return []
        with ExitStack() as stack:
            stack.callback(self._forget)
            self._prompts, self._head = Prompts(self.decoder, self._processor, self._device), self.decoder.head
            stack.enter_context(autocast_to(self._device.torch_device, self._dtype, cached=not self._graphed))
            if not self.decoder.shares:
                return fallback.generate(self._prompts, self._tokenizer, requests, sampling, watch)
            self._chosen: list[torch.Tensor] = []
            for experts in hf_compat.expert_modules(self.decoder.model) if any(x.routed for x in requests) else ():
                stack.enter_context(experts.register_forward_pre_hook(lambda _, x: self._chosen.append(x[1])))
            if self._device.compiles:  # the blocks were compiled for training
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._packs(requests):
                stack.enter_context(linear_cpu.all_packed(self.decoder.body))
                self._head = replace(self._head, layer=linear_cpu.packed(self._head.layer))
            return self._generate(requests, sampling, watch)

    def _forget(self) -> None:
        """What was made from the present weights."""
        del self._prompts, self._head

    def _packs(self, requests: list[Request]) -> bool:
        """A second copy of the weights takes about one pass to make."""
        worthwhile = self._device.is_host and self._dtype == torch.float32 and max(x.max_new for x in requests) >= 8
        return worthwhile and 4 * sum(x.nbytes for x in self.decoder.body.parameters()) < self._device.free_bytes()

    def _generate(self, requests: list[Request], sampling: SamplingParams, watch: Any) -> list[list[Completion]]:
        size, lanes = self._size(requests)
        schedule, cache = Schedule(requests, size.prompts - self._graphed, size.slots, lanes), Cache(size, lanes)
        graphs = Graphs(self._device.api) if self._graphed else None
        while not schedule.done:
            groups, samples = schedule.admit()
            if samples:
                self._prefill(groups, cache)
                logits = torch.stack([sample.group.logits for sample in samples])
            else:
                samples = schedule.running
                logits = self._decode(samples, cache, graphs)
            for sample, drawn in zip(samples, gumbel.draw(logits, sampling, [x.stream for x in samples]), strict=True):
                sample.completion.add(*drawn, sampling, self._tokenizer)
                watch(sample.completion)
            for sample in schedule.release():
                if sample.routes is not None and sample.group.routes is not None:
                    sample.completion.routes = np.concatenate([sample.group.routes, *sample.routes])
        self._graphed &= not (graphs and graphs.broken)
        return schedule.results

    def _size(self, requests: list[Request]) -> tuple[Extent, int]:
        config = self.decoder.config
        token_bytes = config.num_hidden_layers * hf_compat.key_floats(config) * self._dtype.itemsize
        prompt, new = max(len(x.prompt) for x in requests), max(x.max_new for x in requests)
        group = max(len(x.seeds) for x in requests)
        room = int(_CACHE_SHARE * self._device.free_bytes() / token_bytes / (new + prompt * min(1, 2 / group)))
        slots = max(1, min(room, self.most_samples, sum(len(x.seeds) for x in requests)))
        prompts = min(len(requests), slots, 2 * -(-slots // group))
        # A graph needs tensors that stay where they are, and a place for its idle rows.
        length = new if self._graphed else min(new, _FIRST_LENGTH)
        return Extent(prompts + self._graphed, prompt, slots, length), min(group, slots)

    def _pass(self, inputs: dict[str, Any], forest: Forest, attention: Attention) -> list[Any]:
        """The hidden states and, if they are being recorded, the chosen experts [tokens, layers, k]."""
        self._chosen.clear()
        hidden = self.decoder.body(**inputs, use_cache=False, forest=forest, attention=attention)[0][0]
        return [hidden, *([torch.stack(self._chosen, dim=1).short()] if self._chosen else [])]

    def _prefill(self, groups: list[Group], cache: Cache) -> None:
        put, step = self._device.put, max(1, _PREFILL_TOKENS // cache.size.prompt_length)
        for some in (groups[start : start + step] for start in range(0, len(groups), step)):
            laid = self._prompts.lay([group.request for group in some])
            paths = [put(torch.from_numpy(path)) for path in laid.paths]
            attention = cache.prefilling({group.place: path for group, path in zip(some, paths, strict=True)})
            hidden, *routes = self._pass(laid.inputs, laid.forest, attention)
            logits = self._head.logits(hidden[torch.stack([path[-1] for path in paths])])
            for group, path, after, shift in zip(some, paths, logits, laid.shifts, strict=True):
                group.shift = shift
                group.logits, group.routes = after, routes[0][path].cpu().numpy() if routes else None

    def _decode(self, samples: list[Running], cache: Cache, graphs: Graphs | None) -> torch.Tensor:
        rows = [
            (
                x.completion.tokens[-1],
                x.slot,
                x.group.place,
                x.lane,
                len(x.group.request.prompt),
                len(x.completion.tokens) - 1,
                x.group.shift,
            )
            for x in samples
        ]
        _, slots, places, _, prompt_length, length, _ = map(max, zip(*rows, strict=True))
        cache.make_room(length + 1)
        size, used = cache.size, Extent(places + 1, prompt_length, slots + 1, length + 1)
        if graphs:  # few shapes: powers of two
            slots, length = min(size.slots, 1 << slots.bit_length()), min(size.length, 1 << (length | 255).bit_length())
            used, taken = Extent(size.prompts, size.prompt_length, slots, length), {x.slot for x in samples}
            rows += [(0, slot, size.prompts - 1, 0, 0, 0, 0) for slot in range(slots) if slot not in taken]

        def one_token(inputs: torch.Tensor) -> list[torch.Tensor]:
            given = {"input_ids": inputs[:1].long(), "position_ids": inputs[4:].sum(dim=0, keepdim=True)}
            hidden, *routes = self._pass(
                given, Forest([Segment(0, len(rows))]), cache.decoding(inputs[1:6].long(), used)
            )
            return [self._head.logits(hidden), *routes]

        inputs = self._device.put(torch.tensor(rows).T.contiguous())
        logits, *routes = graphs.run(used, one_token, inputs) if graphs else one_token(inputs)
        for sample, chosen in zip(samples, routes[0].cpu().numpy().copy() if routes else (), strict=False):
            if sample.routes is not None:
                sample.routes.append(chosen[None])
        return logits[: len(samples)]
