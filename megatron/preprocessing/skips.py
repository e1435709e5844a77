"""The causes for skipping input. Folders and archives follow the same rules."""

from collections.abc import Sequence
from typing import NamedTuple

# Each cause is worded to follow a number in the summary.
HIDDEN = "hidden files or folders"
BACKUP = "backups that end in ~"
SYSTEM = "system files, such as Thumbs.db or _SUCCESS"
SECRET = "files named like private keys or credentials"
TOKEN_FILE = "token files or unfinished outputs"
DESCRIPTION = "READMEs or licences of a data set"
BESIDE_RECORDS = "other files beside a data set's records"
NOT_IN_STATE = "files that a saved data set's state.json does not name"
TEST_DATA = "data files among source code that have no text field (see --jsonl-keys)"
BINARY = "files that are binary or not UTF-8"
AFTER_QUOTE = "lines after a quotation mark that is never closed"
REPEATED = "repeated names of a file, or links"
OWN_OUTPUT = "earlier outputs of this command"
EMPTY_FILE = "files with no documents"
EMPTY_TEXT = "empty texts"
UNSUPPORTED_FILE = "files in an unsupported format"
CORRUPT = "corrupt files or ends of files"
TOO_LARGE = "documents over --max-line-mib"
NOT_UTF8 = "texts that are not UTF-8"
NOT_JSON = "lines that are not a JSON object"
BAD_ROW = "malformed rows of CSV or TSV"
MISSING_KEY = "records or files without the key"
BAD_VALUE = "records with an unusable value"

WORK_FOLDER_ENDING = "_preprocess.partial"
_OUTPUT_ENDINGS = (".bin", ".idx", ".meta.json", ".partial")
_SYSTEM_FILES = ("desktop.ini", "thumbs.db", "_success", "_metadata", "_common_metadata")
_SECRET_ENDINGS = (".pem", ".key", ".ppk", ".env", ".tfstate", ".tfstate.backup")
_SECRET_FILES = {"id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "credentials", "credentials.json"}
_SECRET_FILES |= {f"secrets.{ending}" for ending in ("json", "yaml", "yml", "toml")}
_COMMIT_MARKERS = ("_started_", "_committed_")  # which Spark writes on Databricks


class Skip(NamedTuple):
    cause: str
    place: str
    message: str | None = None
    """The error message for bad input, which stops a job without `--skip-bad`."""


def cause_to_ignore(name: str, is_folder: bool) -> str | None:
    """The cause, if any, for leaving a file or folder of this name out of a corpus."""
    lower = name.lower()
    if name.startswith("."):
        return HIDDEN
    if is_folder:
        if name.endswith(WORK_FOLDER_ENDING):
            return TOKEN_FILE
        return SYSTEM if lower in ("__macosx", "lost+found") else None
    if lower.endswith(_OUTPUT_ENDINGS):
        return TOKEN_FILE
    if lower in _SECRET_FILES or lower.endswith(_SECRET_ENDINGS):
        return SECRET
    if name.endswith("~"):
        return BACKUP
    is_marker = name.startswith(_COMMIT_MARKERS) and name.rpartition("_")[2].isdecimal()
    return SYSTEM if lower in _SYSTEM_FILES or is_marker else None


def ignored_part(parts: Sequence[str]) -> tuple[str, str] | None:
    """The cause for ignoring a file, and the path of the file or folder that has it."""
    for depth, part in enumerate(parts, 1):
        if part != ".." and (cause := cause_to_ignore(part, depth < len(parts))):
            return cause, "/".join(parts[:depth])
    return None


def too_large(place: str, max_mib: int) -> str:
    return f"{place}: the document is over {max_mib} MiB. Split it, or raise --max-line-mib"
