"""The files of a checkpoint, and of the folder that holds a run's."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
import xxhash
from pydantic import StringConstraints, ValidationError
from torch import Tensor

from megatron.checkpoint.base import Progress, StoredRecord
from megatron.checkpoint.corruption import corrupt, reading
from megatron.checkpoint.native.tensor_file import bytes_of
from megatron.config import TokenizerConfig
from megatron.errors import UserError
from megatron.storage.paths import Location, content_of, names_in

FORMAT_VERSION = 4
MANIFEST = "manifest.json"
INDEX = "index.safetensors"
LATEST = "latest"
TOKENIZER_FOLDER = "tokenizer"
MILESTONES = "milestones"
STEP_NAME = re.compile(r"global_step(0|[1-9][0-9]*)")
SHARD_NAME = re.compile(r"rank\d+\.safetensors")

# No name leads out of the checkpoint's folder.
_FileName = Annotated[str, StringConstraints(pattern=r"^(tokenizer/)?\w[\w.-]*$")]


class Origin(StoredRecord):
    """The checkpoint that a run started from. Empty for a start from scratch."""

    load: str | None = None
    fingerprint: str | None = None


class Lineage(StoredRecord):
    """A run's identity, which is the same in all its checkpoints."""

    run_id: str
    branched_at: int | None = None
    """The `iteration` that the run was started from, which its restarts will name again."""
    inherited: dict[str, Any] = {}
    generation: dict[str, Any] = {}
    origin: Origin | None = None
    """The run's starting checkpoint. None in formats 1 to 3."""


class FileRecord(StoredRecord):
    size: int
    checksum: str


class Manifest(StoredRecord):
    """The content of `manifest.json`, apart from its `format_version` and its `checksum`.

    `checksum` covers all other keys, as `json.dumps` writes them with `sort_keys`. Every checksum
    is a 64-bit XXH3, which detects accidents but not forgery. A shard file's metadata maps each key
    to the checksum of a text such as `torch.float32[64, 16]` followed by the block's bytes. In
    `index.safetensors`, each key lists tensor names, and its table has a row for each of their
    blocks: the rank, the block's starts, and its stops.

    - Version 3 has no plugins, callback state, origin, generation settings, loss history or
      checksums of token files, and always uses GPT-NeoX's sample order.
    - Version 2 also has no `files`. A shard's checksum covers only its metadata, and `checksum`
      leaves out the version.
    - Version 1 also has no index, and no phases in its data plan.
    """

    lineage: Lineage
    """The run's id, what it started from, and the settings inherited from an imported model."""
    progress: Progress
    """The counters, schedule, loss scale, loss history, data plan and callbacks' JSON state."""
    vocab_size: int
    settings: dict[str, Any]
    """The resolved config."""
    plugins: dict[str, dict[str, str]] = {}
    """The plugin of each component that has one, by config section. Never imported."""
    tokenizer: TokenizerConfig
    probe_loss: float | None = None
    """The loss on a fixed input, for `checkpoint_validation_with_forward_pass`."""
    shapes: dict[str, tuple[int, ...]] = {}
    """The global shape of every tensor."""
    shards: dict[_FileName, FileRecord] = {}
    """The shard files. A checksum covers the file's header, which has one for each block."""
    files: dict[_FileName, FileRecord] = {}
    """The index and the tokenizer's files."""

    @property
    def step(self) -> int:
        return self.progress.counters.step

    def weights_only(self) -> "Manifest":
        progress = self.progress.model_copy(update={"optimizer_steps": 0, "callbacks": {}})
        return self.model_copy(update={"progress": progress})

    def encode(self) -> bytes:
        content = {"format_version": FORMAT_VERSION} | self.model_dump(mode="json")
        return json.dumps({"checksum": json_checksum(content)} | content, indent=1).encode()

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        with reading(folder, MANIFEST):
            text = content_of(folder / MANIFEST)
        try:
            content = json.loads(text)
            checksum = content.pop("checksum")
            version = content.pop("format_version")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise corrupt(folder, MANIFEST, "it is not a manifest's JSON") from None
        is_known = version in range(1, FORMAT_VERSION + 1)
        too_new = (
            f"it has format version {version!r:.20}, and this deepy reads versions up to "
            f"{FORMAT_VERSION}. Upgrade deepy"
        )
        covered = content if version in (1, 2) else content | {"format_version": version}
        if checksum != json_checksum(covered):
            reason = "its checksum does not match" + f", or {too_new}" * (not is_known)
            raise corrupt(folder, MANIFEST, reason)
        if not is_known:
            raise UserError(f"{folder / MANIFEST}: {too_new}.")
        if version == 1:
            progress = content["progress"]
            progress["data_plan"] = {
                "revision": 1,
                "batch_size": progress["batch_size"],
                **progress["data_plan"],
            }
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(
                f"{folder / MANIFEST}: this deepy cannot read {key:.200}. Use the release that "
                "wrote it."
            ) from None


def step_name(step: int) -> str:
    return f"global_step{step}"


def unfinished_name(folder_name: str) -> str:
    """The name of a folder while it is written or deleted.

    Object storage cannot rename, so there it names an empty marker file beside the folder.
    """
    return f".{folder_name}.partial"


def deleted_name(folder_name: str) -> str:
    """The name of the marker beside a deleted step's folder that still holds a user's files."""
    return f".{folder_name}.deleted"


def step_folders(root: Location) -> dict[int, Location]:
    """The step folders, deepy's and GPT-NeoX's, by rising step."""
    names = names_in(root)
    if not isinstance(root, Path):
        names = {name for name in names if unfinished_name(name) not in names}
    matches = map(STEP_NAME.fullmatch, names)
    steps = sorted(
        int(match[1])
        for match in matches
        if match and (deleted_name(match[0]) not in names or MANIFEST in names_in(root / match[0]))
    )
    return {step: root / step_name(step) for step in steps}


def folders_set_aside(root: Location) -> list[Location]:
    matches = (re.fullmatch(r"global_step([0-9]+)\.\w+-\w+", name) for name in names_in(root))
    return [root / name for _, name in sorted((int(m[1]), m[0]) for m in matches if m)]


def is_ours(folder: Location) -> bool:
    return any(name in (MANIFEST, INDEX) or SHARD_NAME.fullmatch(name) for name in names_in(folder))


def is_foreign(folder: Location) -> bool:
    """Whether another framework wrote the step. An empty folder is ours, with its files lost."""
    has_theirs = any(n == "config.json" or n.endswith("_states.pt") for n in names_in(folder))
    return has_theirs and not is_ours(folder)


def shard_file(rank: int) -> str:
    return f"rank{rank:05}.safetensors"


def block_key(name: str, offsets: list[int]) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def parse_block_key(key: str) -> tuple[str, list[int]]:
    name, _, offsets = key.rpartition("@")
    return name, [int(offset) for offset in offsets.split(",") if offset]


def bytes_checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def json_checksum(content: Any) -> str:
    return bytes_checksum(json.dumps(content, sort_keys=True).encode())


def tensor_checksum(tensor: Tensor) -> str:
    return pieces_checksum(tensor.dtype, tensor.shape, [tensor])


def pieces_checksum(dtype: torch.dtype, shape: Iterable[int], pieces: Iterable[Tensor]) -> str:
    """The checksum of the tensor that the pieces form when concatenated."""
    digest = xxhash.xxh3_64(f"{dtype}{list(shape)}".encode())
    for piece in pieces:
        digest.update(bytes_of(piece))
    return digest.hexdigest()
