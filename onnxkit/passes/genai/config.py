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
    """The decoder that onnxruntime-genai runs: of several, that with the plainest name."""
    decoders = (name for name, executable in models.items() if may_generate(executable.model, alone=True))
    return min(decoders, key=len, default=None)


def genai_files(results: Mapping[str, Executable]) -> dict[str, str]:
    """The text of genai_config.json, by its name. There is none if the folder has its own."""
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
        "pad_token_id": next((token for token in companions.numbers("pad_token_id") if token >= 0), ends[0]),
        "decoder": {"filename": name, "session_options": {"provider_options": []}, **_decoder(decoder.model)},
    }
    search = {key: given[key] for key in _SEARCH if given.get(key) is not None}
    config = {"model": model, "search": {**search, "max_length": length, "past_present_share_buffer": True}}
    return {GENAI_CONFIG: json.dumps(config, indent=4) + "\n"}


def _decoder(model: ir.Model) -> dict[str, Any]:
    nodes, logits = [node for node in model.graph if node.op_type == "GroupQueryAttention"], logits_of(model)
    heads, groups = (nodes[0].attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads"))
    widths = {fixed_size(past, 3) for node in nodes if (past := node.inputs[3])}
    if len(widths) > 1 or any(node.attributes.get_int("kv_num_heads") != groups for node in nodes):
        raise OptionError("onnxruntime-genai needs caches of one shape in all layers")
    width = widths.pop() or 0
    inputs = {key: value.name for key, role in _INPUTS.items() if (value := input_for(model, role))}
    inputs["past_key_names"] = _pattern([node.inputs[3] for node in nodes])
    inputs["past_value_names"] = _pattern([node.inputs[4] for node in nodes])
    return {
        "head_size": width,
        "hidden_size": heads * width,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "num_hidden_layers": len(nodes),
        "inputs": inputs,
        "outputs": {
            "logits": logits and logits.name,
            "present_key_names": _pattern([node.outputs[1] for node in nodes]),
            "present_value_names": _pattern([node.outputs[2] for node in nodes]),
        },
    }


def _pattern(values: Sequence[ir.Value | None]) -> str:
    names = [(value and value.name) or "" for value in values]
    pattern = re.sub(r"\d+", "%d", names[0].replace("%", "%%"), count=1)
    if "%d" not in pattern or set(names) != {pattern % layer for layer in range(len(names))}:
        raise OptionError(f"onnxruntime-genai needs caches that are numbered by layer, and {names[0]!r} is not")
    return pattern
