"""Files of tokens, read as one long array: those of scripts/make_tokens.py, nanoGPT and llm.c."""

import hashlib
import zlib
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from ...loading.cache import cached
from ...utils.errors import Refused

# llm.c's header has 256 numbers: a mark, a version and the number of tokens. By the first two:
# the type of a token, and the size of the vocabulary.
LLM_C = {(20240520, 1): ("uint16", 50_257), (20240801, 7): ("uint32", 128_256)}
LLM_C_HEADER = 1024  # bytes
BLOCK = 2**22  # tokens in memory at once, in each thread
THREADS = 8
PROBES = 32


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: str
    offset: int  # bytes
    size: int  # tokens
    version: int  # of the file
    vocab_size: int | None = None  # if its header says

    @classmethod
    def open(cls, path: Path, dtype: str) -> "Shard":
        status, header = path.stat(), np.fromfile(path, "<i4", 3).tolist()
        offset, vocab_size = 0, None
        if header[:1] in ([mark] for mark, _ in LLM_C):
            if (known := LLM_C.get(tuple(header[:2]))) is None:
                raise Refused(f"{path} has a header of llm.c, but of an unknown version.")
            (dtype, vocab_size), offset = known, LLM_C_HEADER
        size, rest = divmod(status.st_size - offset, np.dtype(dtype).itemsize)
        if offset and [size, rest] != [*header[2:], 0]:
            raise Refused(
                f"{path} has {max(size, 0):,} tokens, but its header says {sum(header[2:]):,}. "
                "Download it again."
            )
        if rest:
            raise Refused(f"{path} is cut short, or does not hold {dtype} tokens.")
        return cls(path, dtype, offset, size, status.st_mtime_ns, vocab_size)

    def survey(self) -> dict:
        """Reads all of it, for its hash and its highest token."""
        hashed, highest = hashlib.sha256(), 0
        with self.path.open("rb") as file:
            file.seek(self.offset)
            width = np.dtype(self.dtype).itemsize
            while block := file.read(BLOCK * width):
                hashed.update(block)
                highest = max(highest, int(np.frombuffer(block, f"<u{width}").max()))
        return {"hash": hashed.hexdigest()[:16], "highest": highest}

    def wider_dtype(self) -> str | None:
        """What it seems to hold, if it is read in too small pieces: their high parts are near 0."""
        halves = np.fromfile(self.path, "<u2", 2048, offset=self.offset)
        for dtype, count in (("int64", 4), ("uint32", 2)):
            tokens = halves[: len(halves) // count * count].reshape(-1, count)
            are_tokens = len(tokens) >= 64 and tokens[:, 1].max() <= 3 < tokens[:, 0].max()
            if are_tokens and not tokens[:, 2:].any():
                return dtype if 2 * count > np.dtype(self.dtype).itemsize else None
        return None


@lru_cache(maxsize=256)  # each map keeps its file open
def _mapped(shard: Shard) -> np.ndarray:
    return np.memmap(shard.path, shard.dtype, mode="r", offset=shard.offset)


def surveys(shards: list[Shard]) -> list[dict]:
    """Only the first start reads the files, and any start after one of them has changed."""

    def make() -> list[dict]:
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(Shard.survey, shards))

    paths, dtypes = [each.path for each in shards], [each.dtype for each in shards]
    return cached("tokens", paths, dtypes, make) if shards else []


class Shards:
    """It has a length, and gives slices."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.size]
        self.starts = list(accumulate((shard.size for shard in self.shards), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, pieces = wanted.start, min(wanted.stop, len(self)), []
        while start < stop:
            number = bisect_right(self.starts, start) - 1
            first = self.starts[number]
            pieces.append(_mapped(self.shards[number])[start - first : stop - first])
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def checksum(self) -> int:
        """Of its length and a few passages: all that a run of an earlier release has recorded."""
        starts = {len(self) * number // PROBES for number in range(PROBES) if len(self)}
        passages = b"".join(self[start : start + 64].tobytes() for start in sorted(starts))
        return zlib.crc32(passages + str(len(self)).encode())
