"""Fetching what prepare_data.py tokenizes: enwik8, Hugging Face data sets, GPT-2's vocabulary."""

import json
import re
import shutil
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path

from tqdm import tqdm

from megatron.errors import UserError, import_optional
from megatron.storage.atomic import replace_durably, scratch_folder
from megatron.storage.outputs import OutputFile
from megatron.tokenizer.base import loading
from megatron.tokenizer.huggingface import GPT2_MODEL

ENWIK8_URL = "https://mattmahoney.net/dc/enwik8.zip"
TIMEOUT_SECONDS = 60


def enwik8(folder: Path, url: str, force: bool, overwrite: bool = False) -> Path:
    """Fetch enwik8 as JSON Lines with one Wikipedia page a document, so that `split` works."""
    archive, pages = folder / "enwik8.zip", folder / "enwik8.jsonl"
    output = OutputFile(pages, "--data-dir", overwrite, [archive], opening=rb'\{"text": ')
    output.check()
    if force or not archive.exists():
        _download_zip(url, archive)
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


def hugging_face(
    name: str, subset: str | None, split: str, folder: Path, force: bool
) -> list[Path]:
    """The Arrow files of a data set on the hub or in a folder. A stopped download resumes."""
    datasets = import_optional("datasets", "A Hugging Face data set", "datasets")
    try:
        splits = datasets.load_dataset(
            name,
            subset,
            cache_dir=str(folder / "download"),
            download_mode="force_redownload" if force else None,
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
