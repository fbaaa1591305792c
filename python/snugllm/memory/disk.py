"""What a model takes of the disk, and whether its weights can be paged from there."""

import math
import os
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from snugllm.config.sharded import PACKED
from snugllm.config.sizes import format_size
from snugllm.memory.pricing.costs import Costs
from snugllm.weights.packed.cache import FOLDER_SETTING, WeightCache, is_in_memory, nearest_folder
from snugllm.weights.packed.keys import model_key

_WEIGHT_FILES = (".weights", ".safetensors", ".gguf")


class Disk:
    def __init__(self, costs: Costs) -> None:
        self._costs, self._files = costs, costs.config.files
        self._is_here = costs.target.available_bytes is not None
        """A plan may be for another machine."""

    @property
    def download_bytes(self) -> int:
        """About what is yet to be downloaded."""
        config, footprints = self._costs.config, self._costs.footprints
        if self._files.is_complete or self._costs.args.load_format == "dummy":
            return 0
        if config.gguf:
            return sum(config.gguf.file_sizes.values())
        if self._is_packed or "quantization_config" in config.hf:
            return sum(each.weights_bytes for each in footprints)
        specs = (spec for each in footprints for spec in each.model.weights.values())
        stored = config.text.get("dtype") or config.text.get("torch_dtype")
        return sum(math.prod(spec.shape) for spec in specs) * (4 if stored == "float32" else 2)

    @property
    def packed_bytes(self) -> int:
        """The copy in the weight cache that paging would read."""
        return 0 if self._is_packed else self._costs.footprints[0].weights_bytes

    @cached_property
    def obstacle(self) -> str | None:
        """Why weights cannot be paged on this machine."""
        cache, cannot = WeightCache(), "Its weights cannot be paged"
        cure = "run `snugllm pack` and load that folder"
        if not self._costs.args.weight_cache and not self._is_packed:
            return f"{cannot} with weight_cache=False. Turn that on, or {cure}."
        if not self._is_here:
            return None
        download, hub = self.download_bytes, nearest_folder(self._files.home)
        if download > shutil.disk_usage(hub).free:
            return (
                f"Its download of {format_size(download)} does not fit in {hub}. Set download_dir."
            )
        if self._is_packed:
            in_memory = is_in_memory(Path(self._files.fetch([PACKED])[0]))
            return f"{cannot} from a folder in RAM. Move it to a disk." if in_memory else None
        cure = f"Set {FOLDER_SETTING} to another folder, or {cure}."
        if is_in_memory(cache.folder):
            return f"{cannot}, because the weight cache {cache.folder} is in RAM. {cure}"
        if self._is_cached:
            return None
        if not cache.is_writable():
            return f"{cannot}, because the weight cache {cache.folder} cannot be written. {cure}"
        is_shared = os.stat(hub).st_dev == os.stat(nearest_folder(cache.folder)).st_dev
        if (needed := self.packed_bytes + download * is_shared) > (room := cache.room_bytes()):
            return (
                f"{cannot}: that takes {format_size(needed)} of disk, and {cache.folder} has room "
                f"for {format_size(max(room, 0))}. Make room, or set {FOLDER_SETTING} to a folder "
                "on another disk."
            )
        return None

    def pages_freely(self) -> bool:
        """Paging that is not needed never passes the cache's cap, nor counts on an old entry."""
        if self.obstacle:
            return False
        if self._is_packed or not self._is_here:
            return True
        cache = WeightCache()
        return cache.is_writable() and self.packed_bytes <= min(cache.max_bytes, cache.room_bytes())

    def notes(self) -> Iterator[str]:
        """For a plan that pages."""
        download = self.download_bytes
        if self.packed_bytes:
            beside = f", beside a download of {format_size(download)}" * bool(download)
            who = "An earlier start packed" if self._is_cached else "The first start packs"
            yield (
                f"{who} {format_size(self.packed_bytes)} into {WeightCache().folder}{beside}. "
                "To keep one copy, run `snugllm pack` and use its folder. Then delete the "
                "original, and run `snugllm cache clear`."
            )
        elif download:
            yield f"The first start downloads {format_size(download)}."

    def sample_file(self) -> Path | None:
        """A large file on the disk that paging will read, if one is there already."""
        if not self._is_here:
            return None
        files = self._files
        own = [files.first(name) for name in files.present_paths() if name.endswith(_WEIGHT_FILES)]
        cached = [] if self._is_packed else WeightCache().folder.glob("*/*.weights")
        return next(iter([*cached, *own]), None)

    @cached_property
    def _is_packed(self) -> bool:
        is_read = self._costs.config.is_saved and self._costs.args.load_format != "dummy"
        return is_read and bool(self._files.path(PACKED))

    @cached_property
    def _is_cached(self) -> bool:
        costs = self._costs
        formats = costs.footprints[0].formats
        key = model_key(costs.model, formats, costs.config, costs.args, "native")
        return WeightCache().has_any(key)
