"""Writes genai_config.json, from the graph and the settings that came with it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxkit.data.roles import Role, fixed_size
from onnxkit.errors import OptionError
from onnxkit.io.companions import GENAI_CONFIG, Companions
from onnxkit.passes.genai.attention import DEFAULT_CONTEXT
from onnxkit.verify.executable import Executable
from onnxkit.workloads.decode.wiring import input_for, logits_of, may_generate

_INPUTS = {"input_ids": Role.TOKENS, "attention_mask": Role.MASK, "position_ids": Role.POSITIONS}
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "length_penalty")


def main_decoder(models: Mapping[str, Executable]) -> str | None:
    """The one that onnxruntime-genai runs: of several, that with the plainest name."""
    return min((name for name, it in models.items() if may_generate(it.model, alone=True)), key=len, default=None)


def genai_files(results: Mapping[str, Executable]) -> dict[str, str]:
    """A folder's own file is kept."""
    name = main_decoder(results)
    assert name is not None  # or the conversion would have refused
    decoder = results[name]
    if (companions := Companions.of(decoder.path)).find(GENAI_CONFIG):
        return {}
    length, logits = companions.context_length or DEFAULT_CONTEXT, logits_of(decoder.model)
    ends, given = companions.numbers("eos_token_id") or [0], companions.table("generation_config.json")
    model = {
        "type": "decoder",
        "vocab_size": (logits and logits.shape and fixed_size(logits, -1)) or companions.number("vocab_size"),
        "context_length": length,
        "bos_token_id": next(iter(companions.numbers("bos_token_id")), ends[0]),
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": next((it for it in companions.numbers("pad_token_id") if it >= 0), ends[0]),
        "decoder": {"filename": name, "session_options": {"provider_options": []}, **_decoder(decoder.model)},
    }
    search = {key: given[key] for key in _SEARCH if given.get(key) is not None}
    config = {"model": model, "search": {**search, "max_length": length, "past_present_share_buffer": True}}
    return {GENAI_CONFIG: json.dumps(config, indent=4) + "\n"}


def _decoder(model: ir.Model) -> dict[str, Any]:
    nodes, logits = [node for node in model.graph if node.op_type == "GroupQueryAttention"], logits_of(model)
    heads, groups = (nodes[0].attributes.get_int(it, 0) for it in ("num_heads", "kv_num_heads"))
    widths = {fixed_size(past, 3) for node in nodes if (past := node.inputs[3])}
    if len(widths) > 1 or any(node.attributes.get_int("kv_num_heads") != groups for node in nodes):
        raise OptionError("onnxruntime-genai needs caches of one shape in all layers")
    width, ours = (
        widths.pop() or 0,
        {key: value.name for key, role in _INPUTS.items() if (value := input_for(model, role))},
    )
    return {
        "head_size": width,
        "hidden_size": heads * width,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "num_hidden_layers": len(nodes),
        "inputs": ours
        | {f"past_{kind}_names": _pattern([it.inputs[at] for it in nodes]) for kind, at in (("key", 3), ("value", 4))},
        "outputs": {"logits": logits and logits.name}
        | {
            f"present_{kind}_names": _pattern([it.outputs[at] for it in nodes])
            for kind, at in (("key", 1), ("value", 2))
        },
    }


def _pattern(values: Sequence[ir.Value | None]) -> str:
    names = [(value and value.name) or "" for value in values]
    pattern = re.sub(r"\d+", "%d", names[0].replace("%", "%%"), count=1)
    if "%d" not in pattern or set(names) != {pattern % layer for layer in range(len(names))}:
        raise OptionError(f"onnxruntime-genai needs caches that are numbered by layer, and {names[0]!r} is not")
    return pattern
