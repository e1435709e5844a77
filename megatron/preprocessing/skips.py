"""The causes for skipping input. Folders and archives follow the same rules."""

from typing import NamedTuple

# Each cause is worded to follow a number in the summary.
HIDDEN = "hidden files or folders"
BACKUP = "backups that end in ~"
SYSTEM = "system files, such as Thumbs.db or _SUCCESS"
TOKEN_FILE = "token files or unfinished outputs"
DESCRIPTION = "READMEs or licences of a data set"
REPEATED = "repeated names of a file, or links"
OWN_OUTPUT = "earlier outputs of this command"
EMPTY_FILE = "files with no documents"
EMPTY_TEXT = "empty texts"
UNSUPPORTED_FILE = "files in an unsupported format"
CORRUPT = "corrupt files or ends of files"
TOO_LARGE = "documents over --max-line-mib"
NOT_UTF8 = "texts that are not UTF-8"
NOT_JSON = "lines that are not a JSON object"
MISSING_KEY = "records or files without the key"
BAD_VALUE = "records with an unusable value"

WORK_FOLDER_ENDING = "_preprocess.partial"
_OUTPUT_ENDINGS = (".bin", ".idx", ".meta.json", ".partial")
_SYSTEM_FILES = ("desktop.ini", "thumbs.db", "_success")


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
    if name.endswith("~"):
        return BACKUP
    return SYSTEM if lower in _SYSTEM_FILES else None
