"""Chats become the text that transformers makes of them."""

import json
from pathlib import Path

import pytest
from generative import write_tokenizer

from onnxkit.data.chats import ChatTemplates
from onnxkit.data.passages import read_passages
from onnxkit.io.companions import Companions

USER = {"role": "user", "content": "é <b>"}
PARTS = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "é <b>"}]}
TOOLS = [{"name": "f", "about": "<é>"}]
PLAIN = "{{ 'U:' + messages[0].content }}"
BY_PARTS = (
    "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else '[i]' if part.type }}{% endfor %}"
)
CASES = {
    "no tools": ({"chat_template.jinja": "{{ tools is none }} {{ documents is none }}"}, {}, "True True"),
    "tojson": (
        {"chat_template.jinja": "{{ tools | tojson }}{{ messages[0].content | tojson(ensure_ascii=True) }}"},
        {"tools": TOOLS},
        '[{"name": "f", "about": "<é>"}]"\\u00e9 <b>"',
    ),
    "generation": ({"chat_template.jinja": "a \n {%- generation %}\nb\n  {% endgeneration -%} c"}, {}, "ab\nc"),
    "tokens": (
        {
            "chat_template.jinja": "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ image_token }}",
            "tokenizer_config.json": {"pad_token": None, "extra_special_tokens": {"image_token": "<unk>"}},
            "special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}},
        },
        {},
        "<s></s><unk>",
    ),
    "named in the settings": (
        {
            "tokenizer_config.json": {
                "chat_template": [{"name": name, "template": name} for name in ("default", "tool_use")]
            }
        },
        {"tools": TOOLS},
        "tool_use",
    ),
    "named in files": (
        {"chat_template.jinja": "default", "additional_chat_templates/tool_use.jinja": "tool_use"},
        {"tools": TOOLS},
        "tool_use",
    ),
    "a call without content": (
        {"chat_template.jinja": "{{ messages[1].content }}{{ messages[1].reasoning_content }}"},
        {"messages": [USER, {"role": "assistant", "content": None, "thinking": "hm"}]},
        "hm",
    ),
    "parts after a system message": (
        {
            "chat_template.jinja": "{{ raise_exception('no system') if messages[0].role != 'system' }}"
            + BY_PARTS.replace("[0]", "[1]")
        },
        {"messages": [{"role": "system", "content": [{"type": "text", "text": "s"}]}, PARTS]},
        "[i]é <b>",
    ),
    "parts": ({"chat_template.jinja": BY_PARTS}, {"messages": [PARTS]}, "[i]é <b>"),
}


def rendered(files, row):
    write_tokenizer(Path())
    for name, content in {"tokenizer_config.json": {}, **files}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    Path("chat.jsonl").write_text(json.dumps({"messages": [USER], **row}))
    (chat,) = read_passages(Path("chat.jsonl"))
    return ChatTemplates(Companions((Path(),))).rendered(chat)


@pytest.mark.parametrize("case", CASES)
def test_a_template_gets_what_transformers_gives_it(case):
    files, row, expected = CASES[case]
    assert rendered(files, row) == expected
    tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(".")
    assert tokenizer.apply_chat_template(row.get("messages", [USER]), row.get("tools"), tokenize=False) == expected


def test_the_template_of_a_processor():
    assert rendered({"chat_template.json": {"chat_template": PLAIN}}, {}) == "U:é <b>"


@pytest.mark.parametrize("template", [PLAIN, "U:{{ messages[0].content | trim }}", "U:" + BY_PARTS.replace("[i]", "")])
@pytest.mark.parametrize("message", [USER, PARTS])
def test_content_takes_the_form_that_the_template_understands(template, message):
    assert rendered({"chat_template.jinja": template}, {"messages": [message]}) == "U:é <b>"
