"""From a run's rows to samples, and filling the cache of latents for them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from skylift.config import Config
from skylift.console import say, warn
from skylift.data.loader import DataLoader, held_out_count
from skylift.data.order import SampleOrder, permuted
from skylift.data.tally import unused_warning
from skylift.devices import Device
from skylift.diffusion.latents import Latents
from skylift.diffusion.pictures import Decoded, Picture, PictureReader, View, rows
from skylift.diffusion.samples import DiffusionSample
from skylift.distributed.world import World
from skylift.engine import resolve
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.models.load import seed_for


class _NoiseByPosition(DataLoader):
    def samples(self, start: int, count: int) -> list[DiffusionSample]:
        samples = enumerate(super().samples(start, count), start)
        return [replace(sample, seed=seed_for(self._batching.seed, f"noise {at}")) for at, sample in samples]


@dataclass(frozen=True)
class _Uncached:
    """Rows that have been read, and how to read them again."""

    pictures: list[Picture]
    reader: PictureReader
    rows: Callable[..., Any]

    def decoded(self, wanted: Callable[[Picture], bool]) -> Iterator[tuple[Picture, Decoded]]:
        if any(map(wanted, self.pictures)):
            read = self.reader.read(self.rows(quiet=True), lambda _: None, wanted)
            yield from ((picture, decoded) for picture, decoded in read if decoded)


class PictureData:
    def __init__(self, config: Config, latents: Latents, world: World, device: Device) -> None:
        self._config, self._latents, self._world, self._device = config, latents, world, device
        self._reader = PictureReader(config.data, config.media, config.diffusion, latents.sizes, latents.family.source)
        self._uncached: list[_Uncached] = []
        self.examples: list[Picture] = []  # a few of all that are cached, for planning memory

    def load(self, config: Config, given: Any, view: View) -> DataLoader:
        """Read the option `data`, or the `given` rows in its place."""
        entries, dropout = resolve.data_entries(config, given), config.diffusion.prompt_dropout
        with self._world.propagate_errors():
            sources = [self.read(entry, view) for entry in entries]
            validation = [self.read(entry, view, training=False) for entry in config.eval_data]
        content = fingerprint([[(picture.prompt, *picture.digests) for picture in source] for source in sources])
        training: list[Any] = []
        for entry, source in zip(entries, sources, strict=True):
            wanted = config.data.validation
            count = wanted and held_out_count(str(entry), len(source), wanted, len(source))
            held = {permuted(index, len(source), "validation") for index in range(int(count))}
            validation.append([source[index] for index in sorted(held)])
            training.append([DiffusionSample(x, None, dropout) for index, x in enumerate(source) if index not in held])
        held_out: Any = [DiffusionSample(x, seed_for(0, x.digest or x.prompt)) for source in validation for x in source]
        order, reader = (
            SampleOrder(training, config.data.weights, config.seed, config.shuffle),
            replace(self._reader, view=view),
        )
        kinds, manifests = dict.fromkeys(map(str, entries), "pictures"), list(map(reader.manifest, entries, sources))
        return _NoiseByPosition(order, held_out, resolve.batching(config), kinds, content, _manifests=manifests)

    def read(self, entry: Any, view: View, quiet: bool = False, training: bool = True) -> list[Picture]:
        """Decodes each picture that the cache lacks, so that a damaged one is found before anything is loaded."""
        if view not in ("pictures", "pairs", "prompts"):
            raise SkyliftError(f'view must be "pictures", "pairs" or "prompts", not {view!r}.')
        problems: list[str] = []
        found: list[Picture] = []
        seen: set[str] = set()
        unused: Counter[str] = Counter()
        source, reader = partial(rows, entry, self._config.data, training), replace(self._reader, view=view)

        def is_new(picture: Picture) -> bool:
            return any(digest not in seen and self._latents.lacks(digest) for digest in picture.digests)

        for picture, _ in reader.read(source(), problems.append, is_new, unused):
            found.append(picture)
            seen.update(picture.digests)
        if not quiet:
            say(f"{entry}: {len(found):,} {view}" + f", {len(problems):,} bad and skipped" * bool(problems))
            if unused:
                warn(f"{entry}: {unused_warning(unused)}")
        for problem in problems[:5]:
            warn(f"skipped {problem}")
        if not found:
            raise SkyliftError(f"{entry} has nothing to train on.")
        self._uncached.append(_Uncached(found, reader, source))
        return found

    def fill_cache(self) -> None:
        """The ranks of each machine divide what its cache lacks."""
        if not self._uncached:
            return
        world, latents, (pending, self._uncached) = self._world, self._latents, (self._uncached, [])
        pictures = [picture for each in pending for picture in each.pictures]

        def is_mine(digest: str) -> bool:
            return int(digest[:8], 16) % world.local_size == world.local_rank

        def lacks(picture: Picture) -> bool:
            return bool(picture.digests) and is_mine(picture.digests[0]) and any(map(latents.lacks, picture.digests))

        def lacking_prompts(picture: Picture) -> dict[str, str]:
            keys = {latents.prompt_key(prompt, picture): prompt for prompt in ("", picture.prompt)}
            return {key: prompt for key, prompt in keys.items() if is_mine(key) and latents.lacks_prompt(key)}

        with world.propagate_errors():
            latents.add_pictures((pair for each in pending for pair in each.decoded(lacks)), self._device)
            shown: Any = ((picture, []) for picture in pictures)
            if latents.family.prompt_sees_source:
                decoded = (pair for each in pending for pair in each.decoded(lambda x: bool(lacking_prompts(x))))
                shown = ((picture, own.sources.images) for picture, own in decoded)
            prompts = ((*named, images) for picture, images in shown for named in lacking_prompts(picture).items())
            latents.add_prompts(prompts, self._device)
        self.examples = (self.examples + pictures[:: len(pictures) // 64 + 1])[-256:]
        self._device.release_cache()
