"""Download enwik8 or a Hugging Face data set, and tokenize it to DIR/NAME/NAME_text_document."""

import argparse
import json
import os
import re
import shutil
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import get_args

from tqdm import tqdm

from megatron.commands.arguments import (
    add_reading_flags,
    add_workers_flag,
    corpus_of,
    listing_of,
    tokenizer_of,
    writing_output,
)
from megatron.config.data import TokenizerType
from megatron.errors import UserError, import_optional
from megatron.preprocessing.preprocess import PreprocessingJob, run_job
from megatron.storage.atomic import replace_durably, scratch_folder
from megatron.storage.outputs import OutputFile, add_overwrite_flag
from megatron.tokenizer import build_tokenizer
from megatron.tokenizer.base import loading
from megatron.tokenizer.huggingface import GPT2_MODEL

ENWIK8_URL = "https://mattmahoney.net/dc/enwik8.zip"
TIMEOUT_SECONDS = 60


def enwik8(arguments: argparse.Namespace, folder: Path) -> Path:
    """Fetch enwik8 as JSON Lines with one Wikipedia page a document, so that `split` works."""
    archive, pages = folder / "enwik8.zip", folder / "enwik8.jsonl"
    output = OutputFile(pages, "--data-dir", arguments.overwrite, [archive], opening=rb'\{"text": ')
    output.check()
    if arguments.force_redownload or not archive.exists():
        _download_zip(arguments.url, archive)
    try:
        with zipfile.ZipFile(archive) as files:
            text = files.read("enwik8").decode()
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, UnicodeDecodeError) as error:
        raise UserError(f"{archive} is not enwik8 ({error}). Pass --force-redownload") from None
    documents = re.split(r"^(?=  <page>$)", text, flags=re.MULTILINE)
    output.write(json.dumps({"text": document}) for document in documents)
    return pages


def _download_zip(url: str, path: Path) -> None:
    remedy = f"Name a mirror with --url, or put the file at {path}"
    with scratch_folder(path) as folder:
        scratch = folder / path.name
        try:
            with (
                urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
                scratch.open("wb") as file,
                tqdm.wrapattr(file, "write", leave=False, disable=None) as counted,
            ):
                shutil.copyfileobj(response, counted)
        except (OSError, ValueError, HTTPException) as error:
            raise UserError(f"cannot download {path.name} ({error}). {remedy}") from None
        if not zipfile.is_zipfile(scratch):
            raise UserError(f"the download of {path.name} is cut short, or no zip file. {remedy}")
        replace_durably(scratch, path)


def hugging_face(arguments: argparse.Namespace, folder: Path) -> list[Path]:
    """The Arrow files of a data set on the hub or in a folder. A stopped download resumes."""
    name, split = arguments.dataset, arguments.split
    datasets = import_optional("datasets", "A Hugging Face data set", "datasets")
    try:
        splits = datasets.load_dataset(
            name,
            arguments.subset,
            cache_dir=str(folder / "download"),
            download_mode="force_redownload" if arguments.force_redownload else None,
        )
    except Exception as error:  # of the network, the hub or any of the formats
        reason = " ".join(str(error.__cause__ or error).split())
        raise UserError(
            f"cannot load the data set {name} ({reason:.400}). Check its name and --subset"
        ) from None
    if split not in splits:
        raise UserError(f'{name} has no split "{split}", only {list(splits)}. Set --split')
    return [Path(file["filename"]) for file in splits[split].cache_files]


def gpt2_file(name: str, folder: Path) -> str:
    """vocab.json or merges.txt, where GPT-NeoX's configs look for it."""
    from huggingface_hub import hf_hub_download  # slow to import

    path = folder / f"gpt2-{name}"
    if not path.exists():
        with loading(f"{GPT2_MODEL}/{name}", "a file on the Hugging Face hub"):
            cached = hf_hub_download(GPT2_MODEL, name)
        with scratch_folder(path) as scratch:
            replace_durably(shutil.copyfile(cached, scratch / name), path)
    return str(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "dataset",
        nargs="?",
        default="enwik8",
        help="enwik8 (the default), which becomes one document for each Wikipedia page, or a "
        "Hugging Face data set: OWNER/NAME on the Hub, or a folder (needs the extra datasets)",
    )
    add(
        "-d",
        "--data-dir",
        type=Path,
        default=os.environ.get("DATA_DIR") or "data",
        metavar="DIR",
        help="the folder for the downloads and the token files (default: $DATA_DIR, or data)",
    )
    add(
        "-t",
        "--tokenizer",
        dest="tokenizer_type",
        default="GPT2BPETokenizer",
        choices=get_args(TokenizerType),
        help="the kind of tokenizer. By default, GPT-2's is downloaded to DIR/gpt2-vocab.json and "
        "DIR/gpt2-merges.txt",
    )
    add("-v", "--vocab-file", help="the tokenizer's file, folder or Hub name")
    add("-m", "--merge-file", help="the merges.txt of a GPT2BPETokenizer")
    add("-f", "--force-redownload", action="store_true", help="download the data set again")
    add("--url", default=ENWIK8_URL, help="where to download enwik8.zip from")
    add("--subset", help="the configuration of a Hugging Face data set. It is added to NAME")
    add(
        "--split",
        default="train",
        help="the split to tokenize (default: %(default)s). Any other is added to NAME. All splits "
        "are downloaded, to DIR/NAME/download",
    )
    add_reading_flags(parser)
    add_workers_flag(parser)
    add_overwrite_flag(parser)
    return parser


def _output_name(arguments: argparse.Namespace) -> str:
    name = arguments.dataset
    if name == "enwik8":
        if arguments.subset or arguments.split != "train":
            raise UserError("enwik8 has no --subset or --split; divide it with the key split")
        return name
    if "/" not in name and not Path(name).is_dir():
        raise UserError(
            f"{name} is not enwik8, a folder or a hub name. GPT-NeoX's other downloads are not "
            "offered: name the data set on the Hugging Face hub, as OWNER/NAME"
        )
    parts = [Path(name).resolve().name, arguments.subset]
    parts += [arguments.split] if arguments.split != "train" else []
    return re.sub(r"[^\w.-]", "_", "_".join(filter(None, parts)))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    data = arguments.data_dir
    with writing_output(data):
        name = _output_name(arguments)
        folder = data / name
        if folder.resolve().is_relative_to(Path(arguments.dataset).resolve()) and name != "enwik8":
            raise UserError(f"{folder} would be inside the data set. Name another --data-dir")
        if arguments.tokenizer_type == "GPT2BPETokenizer":
            arguments.vocab_file = arguments.vocab_file or gpt2_file("vocab.json", data)
            arguments.merge_file = arguments.merge_file or gpt2_file("merges.txt", data)
        tokenizer = tokenizer_of(arguments)
        _ = build_tokenizer(tokenizer).eod  # fails before the download, if at all
        if arguments.dataset == "enwik8":
            paths = [enwik8(arguments, folder)]
        else:
            paths = hugging_face(arguments, folder)
        arguments.input, arguments.format = list(map(str, paths)), None
        corpus = corpus_of(arguments, listing_of(arguments))
        options = {"ftfy": False, "workers": arguments.workers, "overwrite": arguments.overwrite}
        job = PreprocessingJob(corpus, str(folder / name), tokenizer, append_eod=True, **options)
        run_job(job)
