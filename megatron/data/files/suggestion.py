"""The token files that a mistyped data path may have meant."""

import difflib
import glob
import re
import shlex

from megatron.data.files.joined import corpus_prefixes
from megatron.storage.paths import is_url

# Nearly all names end in `_text_document`, which would make any two of them alike.
_ENDING = re.compile(r"(_[^_]+_document)?(\.bin|\.idx)?$")


def suggestion_for(name: str) -> str:
    """The end of an error about missing token files: a near name in their folder, if any."""
    if is_url(name) or glob.has_magic(name) or corpus_prefixes(name):
        return ""
    folder, slash, base = name.rpartition("/")
    prefixes = reversed(corpus_prefixes(f"{folder}{slash}*"))
    stems = {_ENDING.sub("", prefix.rpartition("/")[2]): prefix for prefix in prefixes}
    nearest = difflib.get_close_matches(_ENDING.sub("", base), stems, 1)
    return f" (did you mean {shlex.quote(stems[nearest[0]])}?)" if nearest else ""
