"""Check the scored tokens of unmarked chat templates against `{% generation %}` marks.

The folder holds pairs `NAME.jinja` and `NAME_training.jinja`, as `trl/chat_templates` of
huggingface/trl does. The reference is the mask that `transformers` gives for the marked one.
"""

import argparse
import re
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.tokenizer.chat import ChatTemplate
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.messages import conversation_of

TAG = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|</?(?:think|tool_call|s|\w+_of_\w+)>")
SPECIAL = {"bos_token": "<bos>", "eos_token": "<eos>"}


def conversations() -> dict[str, dict[str, Any]]:
    def says(role: str, content: str, **fields: Any) -> dict[str, Any]:
        return {"role": role, "content": content, **fields}

    def calls(*ports: str, content: str = "") -> list[dict[str, Any]]:
        function = [{"name": "tide", "arguments": {"port": port}} for port in ports]
        listed = [{"id": "call12345", "type": "function", "function": each} for each in function]
        results = [says("tool", f"{port}: 5.2 m", tool_call_id="call12345") for port in ports]
        return [says("assistant", content, tool_calls=listed), *results]

    port = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
    tide = {"name": "tide", "description": "The tides", "parameters": port}
    tools = [{"type": "function", "function": tide}]
    ask, answer = says("user", "High tide?"), says("assistant", "At noon.")
    reasoned = says("assistant", "<b>Midnight</b>.", reasoning_content="Twelve hours on.")
    return {
        "one turn": {"messages": [ask, answer]},
        "three turns": {"messages": [says("system", "Be brief."), *[ask, answer] * 3]},
        "a question last": {"messages": [ask, answer, ask]},
        "reasoning": {"messages": [ask, reasoned, ask, reasoned]},
        "a call": {"messages": [ask, *calls("Leith"), answer, ask, answer], "tools": tools},
        "a call last": {"messages": [ask, calls("Leith")[0]], "tools": tools},
        "two calls": {"messages": [ask, *calls("Leith", "Oban"), answer], "tools": tools},
        "text and a call": {"messages": [ask, *calls("Oban", content="Wait."), answer]},
    }


def byte_tokenizer(template: str) -> tokenizers.Tokenizer:
    """A token for each byte, so that masks are compared byte by byte, and the template's tags."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*TAG.findall(template), *SPECIAL.values()}))
    return backend


def differences(marked: str, tried: str) -> tuple[int, Counter[str]]:
    """How many conversations gave the same ids in both, and the texts that only one scores."""
    backend = byte_tokenizer(marked)
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=marked, **SPECIAL)
    settings = SPECIAL | {"chat_template": tried}
    ours = ChatTemplate(HuggingFaceTokenizer("tried", backend, settings, [SPECIAL["eos_token"]]))
    compared, found = 0, Counter[str]()
    for record in conversations().values():
        conversation = conversation_of(record["messages"], "messages", record)
        answers = [n for n, each in enumerate(record["messages"]) if each["role"] == "assistant"]
        try:
            ids, is_scored = ours.encode(conversation, answers, close=True)
        except ValueError:  # such as a tool call under a template that has no place for one
            continue
        messages = record["messages"]
        if "content'][0]" in marked and "is string" not in marked:  # it reads only lists of parts
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        expected = theirs.apply_chat_template(
            messages, tools=record.get("tools"), return_assistant_tokens_mask=True
        )
        if ids.tolist() != expected["input_ids"]:
            continue
        compared += 1
        signs = is_scored - np.array(expected["assistant_masks"])
        for sign, run in groupby(zip(signs, ids.tolist(), strict=True), lambda pair: pair[0]):
            if sign:
                text = backend.decode([token for _, token in run], skip_special_tokens=False)
                found[f"{'only we score' if sign > 0 else 'only the marks score'} {text!r}"] += 1
    return compared, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    tally = Counter[str]()
    for path in sorted(parser.parse_args().folder.glob("*_training.jinja")):
        name, marked = path.name.removesuffix("_training.jinja"), path.read_text("utf-8")
        kinds = {
            "marked": marked,
            "marks removed": re.sub(r"(\{%-?\s*(?:end)?)generation", r"\1with", marked),
            "original": path.with_name(f"{name}.jinja").read_text("utf-8"),
        }
        for kind, tried in kinds.items():
            compared, found = differences(marked, tried)
            verdict = "differs" if found else "agrees" if compared else "has another text"
            tally[f"{kind}: {verdict}"] += 1
            print(f"{name}, {kind}: {verdict} on {compared} conversations", *found, sep="\n    ")
    print(*(f"{count:3} {what}" for what, count in sorted(tally.items())), sep="\n")


if __name__ == "__main__":
    main()
