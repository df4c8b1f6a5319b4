"""The metrics of detectors, sound and rerankers, and budgets for single outputs. Each change is planted and counted."""

import json

import numpy as np
import onnx
import pytest
from generative import write_folder
from models import parse, run

import onnxkit
from onnxkit.cli import main
from onnxkit.data.samples import Samples
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.scoring import Scorer
from onnxkit.metrics.suggestions import metric_hints

OBJECTS, CANDIDATES, CLASSES = 10, 40, 3


def error(metric, expected, actual):
    return Scorer(Metrics.of(metric), [expected], Layouts()).score([actual]).error


def scene(lost=0, added=0, moved=0, relabelled=0, noise=0.0):
    """Centres and sizes, and each class's score, for ten objects in a row and thirty places without one."""
    boxes = np.float32([[50 + 100 * at, 60, 40, 30 + at] for at in range(CANDIDATES)])
    scores = np.full((CANDIDATES, CLASSES), 0.01, np.float32)
    scores[range(OBJECTS + added), np.arange(OBJECTS + added) % CLASSES] = 0.9
    scores[:lost] = 0.01
    boxes[3 : 3 + moved, 0] += 15
    scores[6 : 6 + relabelled] = np.roll(scores[6 : 6 + relabelled], 1, 1)
    boxes[OBJECTS + added :] *= 1 + noise
    return boxes, scores


def corners(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def nms_rows(boxes, scores):
    rows = np.column_stack([0 * boxes[:, 0], corners(boxes), scores.max(1), scores.argmax(1)]).astype(np.float32)
    return rows[rows[:, 5] > 0.25]


LAYOUTS = {
    "yolo columns": lambda boxes, scores: {"y": np.hstack([boxes, scores]).T[None]},
    "yolo rows": lambda boxes, scores: {"y": np.hstack([boxes, scores])[None]},
    "yolo corners": lambda boxes, scores: {"y": np.hstack([corners(boxes), scores])[None]},
    "yolo objectness": lambda boxes, scores: {
        "y": np.hstack([boxes, peaks := scores.max(1, keepdims=True), scores / peaks])[None]
    },
    "yolo best": lambda boxes, scores: {"y": np.column_stack([corners(boxes), scores.max(1), scores.argmax(1)])[None]},
    "detr": lambda boxes, scores: {
        "logits": np.log(np.hstack([scores, 1 - scores.sum(1, keepdims=True)]))[None],
        "pred_boxes": boxes[None] / 4000,
    },
    "detr sigmoid": lambda boxes, scores: {"logits": np.log(scores / (1 - scores))[None], "boxes": boxes[None] / 4000},
    "nms": lambda boxes, scores: {"y": nms_rows(boxes, scores)},
    "lists": lambda boxes, scores: {
        "boxes": (rows := nms_rows(boxes, scores))[:, 1:5],
        "labels": rows[:, 6].astype(np.int64),
        "scores": rows[:, 5],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("changes", "share"),
    [
        ({"noise": 0.5}, 0),
        ({"lost": 2}, 0.2),
        ({"added": 3}, 0.3),
        ({"moved": 1}, 0.1),
        ({"lost": 1, "added": 1, "moved": 2, "relabelled": 1}, 0.5),
    ],
)
def test_detections_count_the_boxes_that_change(layout, changes, share):
    written = LAYOUTS[layout]
    assert error("detections", written(*scene()), written(*scene(**changes))) == pytest.approx(share)


def test_candidates_for_one_object_count_once():
    boxes, scores = scene()
    boxes[20:25], scores[20:25] = boxes[0] + 0.5, scores[0] - 0.005
    assert error("detections", LAYOUTS["yolo rows"](boxes, scores), LAYOUTS["yolo rows"](*scene(lost=1))) == 0.1


def test_detections_ask_what_they_cannot_tell():
    boxes, scores = scene()
    scores[:OBJECTS, :2] = 0.9
    outputs = LAYOUTS["yolo columns"](boxes, scores)
    with pytest.raises(onnxkit.OptionError, match="objectness=0 or objectness=1"):
        error("detections", outputs, outputs)
    assert error("y=detections:objectness=0:score=0.8", outputs, outputs) == 0


@pytest.mark.parametrize(
    ("metric", "outputs", "words"),
    [
        ("detections", {"y": np.full((2, 9), 3.5)}, "finds no boxes"),
        ("detections", LAYOUTS["yolo rows"](*scene(lost=OBJECTS)), "finds no box with a score"),
        ("detections:clases=3", {}, "classes"),
        ("detections:score=high", {}, "cannot read 'high'"),
        ("spectral", {"y": np.ones((2, 9))}, "samples of sound"),
        ("ranking", {"y": np.ones((1, 1))}, "two or more samples"),
    ],
)
def test_a_metric_that_does_not_fit_says_so(metric, outputs, words):
    with pytest.raises(onnxkit.OptionError, match=words):
        error(metric, outputs, outputs)


def tune(pitches=(220, 330, 440, 275), length=6000, phase=0.0):
    time = np.arange(length) / 16000
    notes = [sum(np.sin(2 * np.pi * pitch * over * time + phase) / over for over in range(1, 9)) for pitch in pitches]
    return {"y": np.concatenate([note * np.hanning(length) for note in notes]).astype(np.float32)[None, None]}


def test_spectra_ignore_the_phase_and_a_slightly_other_length():
    assert error("l2", tune(), tune(phase=2)) > 1
    assert error("spectral", tune(), tune(phase=2)) < 0.02
    assert error("spectral", tune(), tune(length=6150)) < 0.05


@pytest.mark.parametrize(
    "wrong",
    [
        tune(pitches=(220, 350, 440, 275)),
        tune(pitches=(220, 330, 440)),
        tune(length=8000),
        {"y": tune()["y"] * 0},
        {"y": tune()["y"] / 2},
        {"y": tune()["y"] * np.nan},
        {"y": tune()["y"] + np.random.default_rng(0).normal(0, 0.03, 24000)},
    ],
    ids=["a wrong note", "cut off", "slower", "silent", "quieter", "nan", "noisy"],
)
def test_spectra_notice_what_one_hears(wrong):
    assert error("spectral", tune(), wrong) > 0.08


@pytest.mark.parametrize("shaped", [lambda it: it, lambda it: it[:, None], lambda it: np.stack([-it, it], 1)])
def test_ranking_counts_the_pairs_that_swap(shaped):
    scores = np.float32([5, 4, 3, 2, 1])
    assert error("ranking", {"y": shaped(scores)}, {"y": shaped(3 * scores - 20)}) == 0
    assert error("ranking", {"y": shaped(scores)}, {"y": shaped(scores[[2, 1, 0, 3, 4]])}) == 0.3


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("pairs.tsv", "{}\t{}".format),
        ("pairs.txt", "{}\t{}".format),
        ("pairs.jsonl", lambda *texts: json.dumps(texts)),
        ("pairs.jsonl", lambda query, text: json.dumps({"query": query, "documents": [text]})),
        ("pairs.jsonl", lambda query, text: json.dumps({"text": query, "text_pair": text})),
    ],
)
def test_the_documents_of_a_query_share_a_batch(tmp_path, name, line):
    pairs = [("the cat", "sat"), ("the cat", "on the mat"), ("the cat", "and"), ("dog", "did"), ("dog", "not")]
    (tmp_path / name).write_text("\n".join(line(*pair) for pair in pairs))
    model = parse("""g (int64[b,n] input_ids, int64[b,n] attention_mask, int64[b,n] token_type_ids) => (int64[b,n] y) {
        y = Add(input_ids, token_type_ids) }""")
    samples = Samples([tmp_path / name], write_folder(tmp_path / "chat") / "tokenizer.json")
    first, second = samples.feeds_for(onnxkit.load(model))
    assert (len(first["input_ids"]), len(second["input_ids"])) == (3, 2)
    assert np.diff(first["token_type_ids"].sum(1)).tolist() == [2, -2]


TWO = """g (float[n,64] x) => (float[n,64] fine, float[n,64] rough) <float[64,64] a = random, float[64,64] b = random> {
    fine = MatMul(x, a) rough = MatMul(x, b) }"""
FEEDS = [{"x": np.random.default_rng(seed).standard_normal((32, 64), np.float32)} for seed in range(8)]


def errors_of(result):
    want, got = run(parse(TWO), FEEDS[0]), run(result, FEEDS[0])
    return {name: np.linalg.norm(got[name] - want[name]) / np.linalg.norm(want[name]) for name in want}


@pytest.mark.parametrize("budgets", [["0.3", "fine=0.02"], {"fine": 0.02, "rough": 0.3}, "0.02,rough=0.3"])
def test_an_output_has_its_own_budget(budgets):
    errors = errors_of(onnxkit.quantize(parse(TWO), calibration=FEEDS, max_error=budgets, prefer="size").to_proto())
    assert errors["fine"] < 0.02 < errors["rough"] < 0.3


def test_the_verdict_says_what_was_held_to_what(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(TWO), "a.onnx")
    np.savez("x.npz", **FEEDS[0])
    onnxkit.quantize("a.onnx", "b.onnx", scheme="int4/32/float")
    line = ["compare", "a.onnx", "b.onnx", "--feed", "x.npz", "--max-error", "0.5", "--max-error"]
    assert main([*line, "fine=0.4"]) == 0
    printed = capsys.readouterr().out
    assert "passed, the relative L2 error of 'fine' is 0.0" in printed and "within the budget of 0.4;" in printed
    assert "largest error" not in printed
    assert main([*line, "fine=0.001"]) == 1
    assert "which exceeds the budget of 0.001" in "".join(capsys.readouterr())
    assert main([*line, "fien=0.4"]) == 2


def test_a_stack_of_matrices_is_quantised():
    model = parse("g (float[1,1,s,64] x) => (float[1,4,s,32] y) <float[4,64,32] w = random> { y = MatMul(x, w) }")
    feed = {"x": FEEDS[0]["x"][None, None]}
    result = onnxkit.quantize(model, calibration=[feed], max_error=0.02).to_proto()
    assert result.ByteSize() < model.ByteSize() / 2
    np.testing.assert_allclose(run(result, feed)["y"], run(model, feed)["y"], atol=0.15)


def test_a_hint_names_the_metric_that_suits_sound():
    model = parse("""g (float[1,64] x) => (float[1,4096] y) <float[64,64] w = random, float[64,4096] time = random> {
        pitch = MatMul(x, w) angle = MatMul(pitch, time) y = Sin(angle) }""")
    time = np.outer(np.full(64, 1 / 16), np.arange(4096) / 8).astype(np.float32)
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(time, "time"))
    feeds = [{"x": feed["x"][:1]} for feed in FEEDS]
    try:
        report = onnxkit.quantize(model, calibration=feeds).report
    except onnxkit.VerificationError as failure:
        report = failure.report
    assert any("--metric spectral" in hint for hint in report.hints)


@pytest.mark.parametrize("as_logits", [False, True])
def test_the_last_of_several_sigmoid_classes_counts_even_where_it_leads_the_background(as_logits):
    def outputs(boxes, scores):
        scores[:, -1] += 0.01
        return {"scores": (np.log(scores / (1 - scores)) if as_logits else scores)[None], "boxes": boxes[None]}

    assert error("detections", outputs(*scene()), outputs(*scene(lost=3))) == pytest.approx(0.3)


def test_one_candidate_with_two_classes_makes_no_objectness():
    boxes, scores = scene()
    scores[1, 0] = 0.5
    outputs = LAYOUTS["yolo rows"](boxes, scores)
    with pytest.raises(onnxkit.OptionError, match="objectness=0 or objectness=1"):
        error("detections", outputs, outputs)


def test_the_layout_can_be_given():
    expected, actual = (LAYOUTS["yolo columns"](*scene(lost=count)) for count in (0, 2))
    assert error("detections:layout=columns", expected, actual) == pytest.approx(0.2)
    with pytest.raises(onnxkit.OptionError, match="not 99 classes"):
        error("detections:layout=columns:classes=99", expected, actual)


@pytest.mark.parametrize("shape", [(2,), (2, 5)])
def test_outputs_whose_length_varies_get_no_hint_about_boxes(shape):
    runs = [dict.fromkeys("ab", np.full((*shape, length), 3, np.float32)) for length in (4, 6, 9)]
    for first in range(3):
        assert metric_hints(Metrics(), runs[first:] + runs[:first], Layouts()) == []


def test_detections_have_one_budget_for_boxes_and_scores():
    metrics = Metrics.of("detections").held_to("logits=0.4")
    expected, actual = (LAYOUTS["detr"](*scene(lost=count)) for count in (0, 2))
    assert Scorer(metrics, [expected], Layouts()).score([actual]).error == pytest.approx(metrics.common_budget / 2)


def test_budgets_of_single_outputs_leave_the_others_alone():
    assert Metrics.of("b=cosine").held_to("b=0.3").common_budget == 0.05
    assert Metrics().held_to(["a=0.01", "*=0.3"]).budgets_among("ab") == {"a": 0.01, "b": 0.3}
    with pytest.raises(onnxkit.OptionError, match="'b' has a budget"):
        Scorer(Metrics.of("b=none").held_to("b=0.3"), [dict.fromkeys("ab", np.ones(2))], Layouts())


def test_ranking_takes_an_empty_batch_and_leaves_an_embedding_to_l2():
    runs = [{"y": np.arange(count, dtype="f")[:, None], "vector": np.ones((count, 8), "f")} for count in (0, 3)]
    score = Scorer(Metrics.of("ranking"), runs, Layouts()).score([it | {"vector": it["vector"] * 1.5} for it in runs])
    assert score.outputs == {"y": 0, "vector": pytest.approx(0.5)}


def test_spectra_of_silence_of_integers_and_with_nan():
    silence, pcm = tune()["y"] * 0, [{"y": (tune(phase=it)["y"] * 9000).astype(np.int16)} for it in (0, 2)]
    holed = {"y": np.where(np.arange(24000) == 7, np.nan, tune()["y"])}
    assert error("spectral", {"y": silence}, {"y": silence + 1e-9}) < 0.05
    assert error("spectral", *pcm) < 0.02
    assert error("spectral", holed, holed) == 0
