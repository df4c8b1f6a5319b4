"""Tiny generative models with random weights, in the layouts of optimum's exports."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WORDS = "<pad> <s> </s> <unk> the a of to and in it is was on where why make user assistant :".split()  # noqa: SIM905
VOCABULARY, WIDTH, HEADS, LAYERS = 48, 32, 2, 2
HEAD = WIDTH // HEADS
BANDS, FRAMES = 8, 20


class Graph:
    """`g.Name(*inputs, **attributes)` adds a node. Lists and numbers become constants."""

    def __init__(self, prefix="", weights=None):
        self.prefix, self.nodes, self.inputs, self.outputs = prefix, [], {}, []
        self.weights = {} if weights is None else weights

    def __getattr__(self, op):
        def add(*operands, **attributes):
            names = [it if isinstance(it, str) else self.constant(it) for it in operands]
            self.nodes.append(helper.make_node(op, names, [f"{self.prefix}t{len(self.nodes)}"], **attributes))
            return self.nodes[-1].output[0]

        return add

    def constant(self, data, name=None):
        array, name = np.asarray(data), name or f"c{len(self.weights)}"
        self.weights[name] = numpy_helper.from_array(np.float32(array) if array.dtype.kind == "f" else array, name)
        return name

    def weight(self, name, *shape):
        return self.constant(np.random.default_rng(list(name.encode())).normal(0, 1 / np.sqrt(WIDTH), shape), name)

    def input(self, name, kind, *shape):
        self.inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def output(self, name, value, *shape):
        self.nodes.append(helper.make_node("Identity", [value], [self.prefix + name]))
        self.outputs.append(helper.make_tensor_value_info(self.prefix + name, TensorProto.FLOAT, shape))

    def model(self):
        graph = helper.make_graph(self.nodes, "g", [*self.inputs.values()], self.outputs, [*self.weights.values()])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)

    def size(self, value, axis):
        return self.Gather(self.Shape(value), axis)

    def project(self, x, name):
        return self.MatMul(x, self.weight(name, WIDTH, WIDTH))

    def heads(self, x, name):
        return self.Transpose(self.Reshape(self.project(x, name), [0, 0, HEADS, HEAD]), perm=[0, 2, 1, 3])

    def attend(self, query, keys, values, mask, name):
        scores = self.Mul(self.MatMul(query, self.Transpose(keys, perm=[0, 1, 3, 2])), 0.5)
        mixed = self.MatMul(self.Softmax(self.Add(scores, mask) if mask else scores), values)
        return self.project(self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH]), name)

    def norm(self, x):
        return self.LayerNormalization(x, np.ones(WIDTH))

    def is_real(self, mask):
        return self.Unsqueeze(self.Cast(mask, to=TensorProto.BOOL), [1, 2])

    def rotated(self, x, positions):
        angles = self.Mul(self.Unsqueeze(self.Cast(positions, to=TensorProto.FLOAT), [2]), 0.5 ** np.arange(HEAD // 2))
        cos, sin = (self.Unsqueeze(wave(self.Concat(angles, angles, axis=-1)), [1]) for wave in (self.Cos, self.Sin))
        low, high = self.Slice(x, [0], [HEAD // 2], [3]), self.Slice(x, [HEAD // 2], [HEAD], [3])
        return self.Add(self.Mul(x, cos), self.Mul(self.Concat(self.Neg(high), low, axis=-1), sin))


def decoder(g, has_past=True, encoder=None, window=None, alibi=False, sees_ahead=False):
    """Each graph has a Neg of a Neg, and only those with a cache have a Concat."""
    ids, middle = g.input("input_ids", TensorProto.INT64, "batch", "new"), "decoder." * bool(encoder)

    def past(layer, kind, length):
        return g.input(f"past_key_values.{layer}.{kind}", TensorProto.FLOAT, "batch", HEADS, length, HEAD)

    seen = g.size(past(0, f"{middle}key", "past"), 2) if has_past else g.constant(0)
    total = g.Add(seen, g.size(ids, 1))
    rows, columns = g.Range(seen, total, 1), g.Range(0, total, 1)
    visible = g.LessOrEqual(columns, g.Unsqueeze(g.Add(rows, 1) if sees_ahead else rows, [1]))
    visible = g.And(visible, g.Greater(g.Add(columns, window), g.Unsqueeze(rows, [1]))) if window else visible
    x, bias = g.Neg(g.Neg(g.Gather(g.weight("table", VOCABULARY, WIDTH), ids))), 0.0
    if encoder:
        x = g.Add(x, g.Gather(g.weight("places", 300, WIDTH), rows))
    else:
        visible = g.And(visible, g.is_real(real := g.input("attention_mask", TensorProto.INT64, "batch", "past + new")))
        if alibi:
            counts = g.Unsqueeze(g.Cast(g.CumSum(real, 1), to=TensorProto.FLOAT), [1, 2])
            bias = g.Mul(counts, np.reshape([0.5, 0.25], (HEADS, 1, 1)))
        else:
            positions = g.input("position_ids", TensorProto.INT64, "batch", "new")
    mask = g.Where(visible, bias, -1e30)
    for layer in range(LAYERS):
        normal = g.norm(x)
        query, *cache = (g.heads(normal, f"{name}{layer}") for name in "qkv")
        if not encoder and not alibi:
            query, cache[0] = g.rotated(query, positions), g.rotated(cache[0], positions)
        for index, kind in enumerate(("key", "value")):
            cache[index] = (
                g.Concat(past(layer, middle + kind, "past"), cache[index], axis=2) if has_past else cache[index]
            )
            g.output(f"present.{layer}.{middle}{kind}", cache[index], "batch", HEADS, "past + new", HEAD)
        x = g.Add(x, g.attend(query, *cache, mask, f"o{layer}"))
        if encoder:
            x = g.Add(x, cross_attention(g, g.norm(x), layer, past if has_past else None, encoder))
        x = g.Add(x, g.project(g.Relu(g.project(g.norm(x), f"up{layer}")), f"down{layer}"))
    g.output("logits", g.MatMul(g.norm(x), g.weight("head", WIDTH, VOCABULARY)), "batch", "new", VOCABULARY)
    g.outputs.insert(0, g.outputs.pop())
    return g


def cross_attention(g, x, layer, past, encoder):
    cache, mask = [], None
    for kind in ("key", "value"):
        if past:
            cache.append(past(layer, f"encoder.{kind}", "source"))
            if g.prefix:
                g.output(
                    f"present.{layer}.encoder.{kind}", g.constant(np.zeros((0, HEADS, 1, HEAD))), 0, HEADS, 1, HEAD
                )
        else:
            states = g.input("encoder_hidden_states", TensorProto.FLOAT, "batch", "source", WIDTH)
            cache.append(g.heads(states, f"cross_{kind}{layer}"))
            g.output(f"present.{layer}.encoder.{kind}", cache[-1], "batch", HEADS, "source", HEAD)
    if encoder == "text":
        mask = g.Where(g.is_real(g.input("encoder_attention_mask", TensorProto.INT64, "batch", "source")), 0.0, -1e30)
    return g.attend(g.heads(x, f"cross_q{layer}"), *cache, mask, f"cross_o{layer}")


def merged(encoder):
    g = Graph()
    later, first = (decoder(Graph(prefix, g.weights), prefix == "later/", encoder) for prefix in ("later/", "first/"))
    g.inputs = first.inputs | later.inputs
    bodies = [helper.make_graph(it.nodes, it.prefix, [], it.outputs) for it in (later, first)]
    g.outputs = decoder(Graph(), False, encoder).outputs
    choice = [g.input("use_cache_branch", TensorProto.BOOL, 1)], [it.name for it in g.outputs]
    g.nodes.append(helper.make_node("If", *choice, then_branch=bodies[0], else_branch=bodies[1]))
    return g


def encoder_of(kind):
    g, mask = Graph(), None
    if kind == "text":
        x = g.Gather(g.weight("table", VOCABULARY, WIDTH), g.input("input_ids", TensorProto.INT64, "batch", "source"))
        mask = g.Where(g.is_real(g.input("attention_mask", TensorProto.INT64, "batch", "source")), 0.0, -1e30)
    else:
        features = g.input("input_features", TensorProto.FLOAT, "batch", BANDS, FRAMES)
        x = g.Transpose(g.Conv(features, g.weight("conv", WIDTH, BANDS, 3)), perm=[0, 2, 1])
    x = g.Add(x, g.attend(*(g.heads(g.norm(g.Identity(x)), f"encoder_{it}") for it in "qkv"), mask, "encoder_o"))
    g.output("last_hidden_state", g.norm(x), "batch", "source", WIDTH)
    return g


def write_tokenizer(folder):
    marks = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": it, "special": True, **marks} for at, it in enumerate(WORDS[:4])],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {it: at for at, it in enumerate(WORDS)}, "unk_token": "<unk>"},
    }
    template = "{{ bos_token }}{% for it in messages %} {{ it.role }}: {{ it.content }}{% endfor %}"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "<s>"}))


def write_folder(folder, kind="decoder", subfolder="", **options):
    """`kind` is `decoder`, or for an encoder with its decoders `text` or `speech`."""
    (folder / subfolder).mkdir(parents=True)
    graphs = {"model": decoder(Graph(), **options)}
    if kind != "decoder":
        graphs = {"encoder_model": encoder_of(kind), "decoder_model_merged": merged(kind)}
        graphs |= {f"decoder{'_with_past' * it}_model": decoder(Graph(), it, kind) for it in (False, True)}
    for name, graph in graphs.items():
        onnx.save(graph.model(), folder / subfolder / f"{name}.onnx")
    config = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 300}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder
