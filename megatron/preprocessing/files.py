"""Listing the files of an input or an archive, and telling their formats."""

import bz2
import glob
import gzip
import lzma
import os
import re
import stat
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from megatron.errors import UserError
from megatron.preprocessing import skips
from megatron.preprocessing.skips import Skip, cause_to_ignore
from megatron.storage.outputs import Receipt, is_same_file

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Kind = Literal["lines", "text", "unknown", "tar", "zip", "parquet", "arrow"]
Members = Iterator[tuple[str, IO[bytes] | None]]
"""Each file's name and content. A link has none."""


# Large corpora are often packed with `zstd --long=31`, which the default window refuses.
_open_zstd = partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31})
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "": lambda file: file,
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}


class Format(NamedTuple):
    kind: Kind
    compression: str = ""


_STREAMS: dict[str, Kind] = {
    ".jsonl": "lines",
    ".json": "lines",
    ".ndjson": "lines",
    ".txt": "text",
    ".md": "text",
    ".rst": "text",
    ".tar": "tar",
}
_FILES = {
    ".tgz": Format("tar", ".gz"),
    ".zip": Format("zip"),
    ".parquet": Format("parquet"),
    ".arrow": Format("arrow"),
}
UNSUPPORTED = (
    f"is in an unsupported format. A data file's name must end in {', '.join(_FILES)}, or in "
    f"{', '.join(_STREAMS)}, which {', '.join(filter(None, DECOMPRESSORS))} may follow. "
    "Convert or rename it, or name the other files with a glob"
)
# LICENSE-MIT and README_zh.md are such names, and license-disputes.md is not.
_DESCRIPTION = re.compile(r"(?i:readme|licen[cs]e)(\.\w+){0,2}|(README|LICEN[CS]E)[-_.].*")
# A file with such an ending, last or next to last, is never taken for one plain text.
_DATA_ENDINGS = {*_FILES, *DECOMPRESSORS, ".jsonl", ".ndjson", ".tar", ".csv", ".tsv", ".pq"}
_DATA_ENDINGS |= {".feather", ".gzip", ".lz4", ".br", ".7z", ".rar"}


class Listing(NamedTuple):
    paths: list[Path]
    ignored: list[Skip]

    def apart_from(self, output: Path, command: str, arguments: Iterable[str]) -> "Listing":
        """Drop the command's earlier result, if only a folder or a glob brought that in."""
        is_named = any(is_same_file(output, Path(name)) for name in split_names(arguments))
        if is_named or Receipt.beside(output).command != command:
            return self
        paths = [path for path in self.paths if not is_same_file(path, output)]
        if len(paths) in (0, len(self.paths)):
            return self
        return Listing(paths, [*self.ignored, Skip(skips.OWN_OUTPUT, str(output))])

    def of_examples(self) -> list[Path]:
        """The paths without READMEs, for commands that read only records."""
        return [path for path in self.paths if not is_description(path.name)] or self.paths

    def each_once(self) -> "Listing":
        """Keep each file under its first name. Links and overlapping inputs give it others."""
        first_names: dict[tuple[int, int], Path] = {}
        ignored = [*self.ignored]
        for path in self.paths:
            status = path.stat()
            # Some file systems that are mounted over a network number every file 0.
            identity = status.st_dev, status.st_ino or hash(path.resolve())
            if identity in first_names:
                ignored.append(Skip(skips.REPEATED, str(path)))
            first_names.setdefault(identity, path)
        return Listing([*first_names.values()], ignored)


def format_of(name: str) -> Format | None:
    stem, dot, ending = name.lower().rpartition(".")
    if (last := dot + ending) in _FILES:
        return _FILES[last]
    if last in _STREAMS:
        return Format(_STREAMS[last])
    kind = _STREAMS.get(Path(stem).suffix)
    return Format(kind, last) if kind and last in DECOMPRESSORS else None


def may_be_text(name: str) -> bool:
    """Whether its format is unknown, as that of source code is, and not a table's or archive's."""
    endings = name.lower().split(".")[1:][-2:]
    return not format_of(name) and _DATA_ENDINGS.isdisjoint(f".{each}" for each in endings)


def holds_records(name: str) -> bool:
    """Whether the name is that of records. A bare `.json` is not: source trees have those too."""
    form = format_of(name)
    return bool(form and form.kind != "text" and not name.lower().endswith(".json"))


def unnamed_texts(paths: Sequence[Path]) -> frozenset[Path]:
    """The files of unknown format that are documents: those with no records beside or below."""
    candidates = [path for path in paths if may_be_text(path.name)]
    if not candidates:
        return frozenset()
    data_sets = _folders_above(path for path in paths if holds_records(path.name))
    return frozenset(path for path in candidates if path.parent not in data_sets and path.is_file())


def _folders_above(paths: Iterable[Path]) -> set[Path]:
    folders = {path.parent for path in paths}
    return folders.union(*(folder.parents for folder in folders))


def is_description(name: str) -> bool:
    """Whether it is a README or a licence in Markdown, reStructuredText or no known format."""
    if not _DESCRIPTION.fullmatch(name):
        return False
    form = format_of(name)
    return not form or name.lower().removesuffix(form.compression).endswith((".md", ".rst"))


def input_files(arguments: Iterable[str]) -> list[Path]:
    return list_inputs(arguments).paths


def list_inputs(arguments: Iterable[str]) -> Listing:
    """List the files of comma-separated files, folders and globs, in the given order."""
    listing = Listing([], [])
    try:
        for name in split_names(arguments):
            found = _listing_of(name)
            if found.ignored and not found.paths:
                cause, place, _ = found.ignored[0]
                found_only = f"{cause} ({place})"
                raise UserError(f"{name} holds no files but {found_only}. Name each to read it")
            if not found.paths:
                folder = Path(name).is_dir()
                raise UserError(f"{name} holds no files" if folder else f"there is no file {name}")
            listing.paths.extend(found.paths)
            listing.ignored.extend(found.ignored)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    if not listing.paths:
        raise UserError("--input is empty; name files, folders or globs")
    return listing


def split_names(arguments: Iterable[str]) -> Iterator[str]:
    for argument in arguments:
        is_one_name = os.path.exists(argument)  # noqa: PTH110  (pathlib raises on a long list)
        yield from [argument] if is_one_name else filter(None, argument.split(","))


def matching(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def _listing_of(name: str) -> Listing:
    """List one name. A named file is always taken, while one in a folder or glob may not be."""
    named = Path(name)
    if named.exists() and not named.is_dir():
        return Listing([named], [])
    tops = [named] if named.exists() else matching(name)
    # `**` matches a folder, and all that is in it too.
    if folders := {top for top in tops if top.is_dir()}:
        tops = [top for top in tops if folders.isdisjoint(top.parents)]
    found = [each for top in tops for each in _walk(top, frozenset(), named.is_relative_to(top))]
    paths = [each for each in found if isinstance(each, Path)]
    ignored = [each for each in found if isinstance(each, Skip)]
    if descriptions := _descriptions_among(paths):
        ignored += [Skip(skips.DESCRIPTION, str(path)) for path in sorted(descriptions)]
        paths = [path for path in paths if path not in descriptions]
    return Listing(paths, ignored)


def _walk(path: Path, ancestors: frozenset[Path], is_named: bool = False) -> Iterator[Path | Skip]:
    is_folder = path.is_dir()
    cause = cause_to_ignore(path.name, is_folder)
    if skips.WORK_FOLDER_ENDING + os.sep in str(path):  # a glob can reach inside
        cause = skips.TOKEN_FILE
    if cause and not (is_named or path.name == ".."):
        yield Skip(cause, str(path))
    elif not is_folder:
        path.stat()  # a link may be broken
        yield path
    elif (folder := path.resolve()) in ancestors:  # or lead back up
        yield Skip(skips.REPEATED, str(path))
    else:
        ancestors |= {folder}
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            yield from _walk(child, ancestors)


def _descriptions_among(paths: list[Path]) -> set[Path]:
    """The READMEs with records beside or below them. Among plain texts a README is a document."""
    candidates = [path for path in paths if is_description(path.name)]
    if not candidates:
        return set()
    described = _folders_above(p for p in paths if (f := format_of(p.name)) and f.kind != "text")
    return {path for path in candidates if path.parent in described or not format_of(path.name)}


def zip_members(file: IO[bytes]) -> Members:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                yield member.filename, None
            elif not member.is_dir():
                with archive.open(member) as content:
                    yield member.filename, content


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises if missing or corrupt, which `tarfile` takes for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(error) from None


def tar_members(stream: IO[bytes]) -> Members:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if not member.isdir():
                yield member.name, archive.extractfile(member) if member.isfile() else None
        # Only at the end of its stream does a decompressor compare the checksum.
        while padding := archive.fileobj.read(tarfile.RECORDSIZE):
            if any(padding):
                raise tarfile.ReadError("data follows the archive's end")
