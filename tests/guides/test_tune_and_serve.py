import json
from pathlib import Path

from tests.support.llama_server import free_port, needs_llama_cpp


@needs_llama_cpp
def test_llama_cpp_gives_the_answer_of_deepy_generate(follow):
    follow("guides/tune-and-serve.md", PORT=str(free_port()), LLAMA_ARG_THREADS="1")
    reply, sample = (json.loads(Path(name).read_text()) for name in ("reply.json", "samples.jsonl"))
    [choice] = reply["choices"]
    assert (choice["finish_reason"], sample["finished"]) == ("stop", True)
    assert choice["message"]["content"].strip() == sample["text"].strip()
    assert reply["usage"]["completion_tokens"] == sample["length"] + 1  # and the stop token
    assert json.loads(sample["text"]) == {"year": 2015, "month": 3, "day": 14}
