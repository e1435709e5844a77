"""Chat templates in the styles that models use, and small tokenizers for them.

Each style marks its answers, so `transformers` gives the reference mask. Its `UNMARKED` twins
write the same text without marks.
"""

import json
import re

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from megatron.tokenizer.huggingface import HuggingFaceTokenizer

TAGS = "<s> </s> <|open|> <|close|> <|user|> <|assistant|> <|system|> <|tool|> <|result|> <|done|>"
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}

TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}"
)
BODY = "{{ m.content }}" + CALLS
PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def marked(text):
    return "{% generation %}" + text + "{% endgeneration %}"


def by_role(answer, other):
    return "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}"


def loop(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


def unmarked(template):
    return re.sub(r"(\{% (?:end)?)generation", r"\1with", template)


HEADER, CLOSED = "<|open|>{{ m.role }}\n", BODY + "<|close|>{{ '\\n' }}"
TURN = HEADER + by_role(marked(CLOSED), CLOSED)
REASONING = "{% if loop.index0 > ns.asked %}<think>{{ m.reasoning_content }}</think>{% endif %}"
NEXT_ROLE = "<|{{ 'tool' if m.tool_calls else 'user' }}|>"
RESULTS = (
    "{% for r in messages[loop.index :][: m.tool_calls | length] if r.role == 'tool' %}"
    "{% if not loop.first %}<|result|>{% endif %}{{ r.content }}<|done|>{% endfor %}"
)

STYLES = {
    "headers": TOOLS + loop(TURN) + PROMPT,
    "instructions": "{{ bos_token }}" + TOOLS
    + "{% set first = 1 if messages[0].role == 'system' else 0 %}{% for m in messages[first:] %}"
    + by_role(
        marked(" {{ m.content | trim }}" + CALLS + "{{ eos_token }}"),
        "[INST] {{ messages[0].content if first and loop.first }}{{ m.content | tojson }} [/INST]",
    )
    + "{% endfor %}",
    "reasoning only after the last question": TOOLS + "{% set ns = namespace(asked=0) %}"
    + loop("{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}")
    + loop(HEADER + by_role(marked(REASONING + CLOSED), CLOSED)) + PROMPT,
    "an EOS after the last turn": TOOLS + loop(TURN)
    + "{% if add_generation_prompt %}<|open|>assistant\n{% else %}"
    + marked("</s>") + "{% endif %}",
    "the next role ends an answer": TOOLS
    + loop(by_role(
        "<|assistant|>\n" + marked(BODY + NEXT_ROLE),
        "{% if loop.first or loop.previtem.role != 'assistant' %}<|{{ m.role }}|>{% endif %}"
        "{{ ':' ~ m.content }}",
    ))
    + "{% if add_generation_prompt %}<|assistant|>\n{% endif %}",
    "results inside the answer": TOOLS
    + "{% for m in messages %}{% if m.role != 'tool' %}"
    + by_role(
        "{% if loop.previtem.role != 'tool' %}<|open|>assistant\n{% endif %}"
        "{% if m.tool_calls %}" + marked(BODY + "<|result|>") + RESULTS
        + "{% else %}" + marked(BODY + "<|close|>") + "{% endif %}",
        HEADER + CLOSED,
    )
    + "{% endif %}{% endfor %}"
    + "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|open|>assistant\n"
    + "<think></think>{% endif %}",
}  # fmt: skip

_MACRO = "{% macro turn(m) %}" + TURN + "{% endmacro %}" + TOOLS
_BY_INDEX = "{% for i in range(messages | length) %}{% set m = messages[i] %}"
UNMARKED = {name: [unmarked(template)] for name, template in STYLES.items()}
UNMARKED["headers"] += [
    unmarked(_MACRO) + loop("{{ turn(m) }}") + PROMPT,
    _MACRO + loop("{{ turn(m) }}") + PROMPT,  # marks where `transformers` cannot place them
    TOOLS + _BY_INDEX + unmarked(TURN) + "{% endfor %}" + PROMPT,
    TOOLS + "{% set all %}" + loop(unmarked(TURN)) + "{% endset %}{{ all }}" + PROMPT,
]
UNMARKED["the next role ends an answer"] = [
    TOOLS
    + loop(by_role("<|assistant|>\n" + BODY, "<|{{ m.role }}|>{{ ':' ~ m.content }}"))
    + "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
]


def backend(kind="bytes"):
    """Only `pieces` has no accelerated offsets. `fallback` is like Llama 2. All add a BOS."""
    made = tokenizers.Tokenizer(models.BPE(unk_token=None if kind == "bytes" else "<s>"))
    if kind != "bytes":
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.normalizer, made.decoder = normalizers.NFC(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=TAGS.split(),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator(["assistant\n\n user\n \n high tide 潮 é\n  a"] * 3, trainer)
    if kind == "fallback":
        spec = json.loads(made.to_str())
        vocab = spec["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        spec["model"]["byte_fallback"] = True
        made = tokenizers.Tokenizer.from_str(json.dumps(spec))
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return made


def tokenizer(template, made):
    return HuggingFaceTokenizer("test", made, SPECIAL | {"chat_template": template}, ["</s>"])
