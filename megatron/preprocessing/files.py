"""Listing the files of an input: a file, a folder, a glob or a URL."""

import glob
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron.errors import UserError
from megatron.preprocessing import skips
from megatron.preprocessing.blocks import BlockReader
from megatron.preprocessing.formats import Format, format_of, is_description
from megatron.preprocessing.remote import RemoteFile, Source, list_remote, open_source, status_of
from megatron.preprocessing.skips import Skip, cause_to_ignore, ignored_part
from megatron.preprocessing.splits import mixed_splits, without_strays
from megatron.preprocessing.trees import Tree, TreeFile
from megatron.storage.credentials import NO_CREDENTIALS, holds_credential
from megatron.storage.outputs import Receipt, is_same_file
from megatron.storage.paths import is_url, locate


class Listing(NamedTuple):
    paths: list[Source]
    ignored: list[Skip]
    formats: Mapping[Source, Format | None]
    """The format to read each path in. None is an unsupported one."""
    warnings: list[str]

    def apart_from(self, output: Path, command: str, arguments: Iterable[str]) -> "Listing":
        """Drop the command's earlier result, if only a folder or a glob brought that in."""
        is_named = any(is_same_file(output, Path(name)) for name in split_names(arguments))
        if is_named or Receipt.beside(output).command != command:
            return self
        paths = [p for p in self.paths if not (isinstance(p, Path) and is_same_file(p, output))]
        if len(paths) in (0, len(self.paths)):
            return self
        ignored = [*self.ignored, Skip(skips.OWN_OUTPUT, str(output))]
        return self._replace(paths=paths, ignored=ignored)

    def of_examples(self) -> list[Source]:
        """The paths without READMEs, for commands that read only records."""
        return [path for path in self.paths if not is_description(path.name)] or self.paths

    def each_once(self) -> "Listing":
        """Keep each file under its first name. Links and overlapping inputs give it others."""
        first_names: dict[Hashable, Source] = {}
        ignored = [*self.ignored]
        for path in self.paths:
            if (identity := status_of(path).identity) in first_names:
                ignored.append(Skip(skips.REPEATED, str(path)))
            first_names.setdefault(identity, path)
        return self._replace(paths=[*first_names.values()], ignored=ignored)


def input_files(arguments: Iterable[str]) -> list[Source]:
    return list_inputs(arguments).paths


def list_inputs(arguments: Iterable[str], reader: BlockReader | None = None) -> Listing:
    """List the files of comma-separated inputs, in the given order.

    Without a `reader`, which knows the keys, every file that is named as data counts as records.
    """
    inputs, named = [], Tree(is_named=True)
    try:
        for name in split_names(arguments):
            found = _found_at(name)
            if isinstance(found, list):
                files, strays = without_strays([f for f in found if not isinstance(f, Skip)])
                ignored, tree = [each for each in found if isinstance(each, Skip)] + strays, Tree()
            else:
                files, ignored, tree = [found], [], named
            described = {file: _tree_file(file, reader) for file in files}
            for each in described.values():
                tree.add(each)
            if tree is not named:  # the shell makes `repo/*` a list of files and folders
                named.counts += tree.counts
                named.spare_bytes += tree.spare_bytes
            inputs.append((name, tree, described, ignored))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    if not inputs:
        raise UserError("--input is empty; name files, folders, globs or URLs")
    listings = [_listing_of(*each) for each in inputs]
    return Listing(
        [path for listing in listings for path in listing.paths],
        [skip for listing in listings for skip in listing.ignored],
        {path: form for listing in listings[::-1] for path, form in listing.formats.items()},
        [warning for listing in listings for warning in listing.warnings],
    )


def _listing_of(
    name: str, tree: Tree, files: Mapping[Source, TreeFile], ignored: list[Skip]
) -> Listing:
    formats = {}
    for path, file in files.items():
        if isinstance(treatment := tree.treatment_of(file), str):
            ignored.append(Skip(treatment, str(path)))
        else:  # a pipe's name says nothing about what comes through it
            formats[path] = treatment if file.form or not tree.is_named or path.is_file() else None
    if ignored and not formats:
        cause, place, _ = ignored[0]
        raise UserError(f"{name} holds no files but {cause} ({place}). Name each to read it")
    if not formats:
        is_folder = Path(name).is_dir()
        raise UserError(f"{name} holds no files" if is_folder else f"there is no file {name}")
    warning = mixed_splits(name, [p for p, form in formats.items() if form and not form.is_text])
    return Listing([*formats], ignored, formats, [warning] if warning else [])


def _tree_file(path: Source, reader: BlockReader | None) -> TreeFile:
    form = format_of(path.name, reader.stated if reader else None)
    folder, has_keys = str(path).rpartition("/")[0], partial(_has_keys, reader, path, form)
    return TreeFile(folder, path.name, form, lambda: status_of(path).size, has_keys)


def _has_keys(reader: BlockReader | None, path: Source, form: Format | None) -> bool | None:
    if not (reader and path.is_file()):
        return True
    with open_source(path) as file:
        return reader.has_keys(str(path), form, file)


def split_names(arguments: Iterable[str]) -> Iterator[str]:
    for argument in arguments:
        if is_url(argument) and holds_credential(argument):  # a password may have a comma
            raise UserError(f"{NO_CREDENTIALS}.")
        is_one_name = os.path.exists(argument)  # noqa: PTH110  (pathlib raises on a long list)
        yield from [argument] if is_one_name else filter(None, argument.split(","))


def matching(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def _found_at(name: str) -> Source | list[Source | Skip]:
    """The file of that name, or what a folder or a glob holds."""
    named = locate(name)
    if not isinstance(named, Path):
        found = list_remote(str(named))
        return found if isinstance(found, RemoteFile) else [*_without_ignored(found)]
    if named.exists() and not named.is_dir():
        return named
    tops = [named] if named.exists() else matching(str(named) if is_url(name) else name)
    # `**` matches a folder, and all that is in it too.
    if folders := {top for top in tops if top.is_dir()}:
        tops = [top for top in tops if folders.isdisjoint(top.parents)]
    return [
        each for top in tops for each in _walk(top, top, frozenset(), named.is_relative_to(top))
    ]


def _without_ignored(files: Sequence[tuple[list[str], RemoteFile]]) -> Iterator[Source | Skip]:
    counted = set()
    for parts, file in files:
        if not (ignored := ignored_part(parts)):
            yield file
        elif ignored not in counted:  # a hidden folder counts once
            counted.add(ignored)
            yield Skip(ignored[0], str(file).removesuffix("/".join(parts)) + ignored[1])


def _walk(
    path: Path, entry: Path | os.DirEntry[str], ancestors: frozenset[Path], is_named: bool = False
) -> Iterator[Path | Skip]:
    """The files at or below `path`. A folder's `entry` knows its type without a system call."""
    is_folder = entry.is_dir()
    cause = cause_to_ignore(entry.name, is_folder)
    if skips.WORK_FOLDER_ENDING + os.sep in str(path):  # a glob can reach inside
        cause = skips.TOKEN_FILE
    if cause and not (is_named or entry.name == ".."):
        yield Skip(cause, str(path))
    elif entry.is_file():
        yield path
    elif not is_folder and format_of(entry.name):
        path.stat()  # a broken link to data is an error, since the data is missing
        yield path
    elif not is_folder or (folder := path.resolve()) in ancestors:  # a link may lead back up
        yield Skip(skips.REPEATED, str(path))
    else:
        ancestors |= {folder}
        for child in sorted(os.scandir(path), key=lambda child: child.name):
            yield from _walk(path / child.name, child, ancestors)
