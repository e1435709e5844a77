import pytest

from megatron.data.files.suggestion import suggestion_for
from tests.data.helpers import write


@pytest.mark.usefixtures("in_scratch_folder")
def test_the_nearest_name_is_found_whatever_its_key():
    for name in ("code_text_document", "help_Body Text_document"):
        write(name, [[1, 2]])
    for typed in ("help_text_document", "help", "hepl_text_document.bin"):
        assert suggestion_for(typed) == " (did you mean 'help_Body Text_document'?)"
    for typed in ("wiki_text_document", "code_text_document", "absent/help"):
        assert suggestion_for(typed) == ""
