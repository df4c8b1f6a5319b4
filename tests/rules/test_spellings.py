from rule_cases import cases, declines, rewrites

GEMM, MATMUL = ({"spellings": {"linear": name}} for name in ("gemm", "matmul"))
PIXELS = {"spellings": {"pointwise": "matmul"}}
SUM = {"spellings": {"residuals": "sum"}}
OLD = {"runtime_version": "1.31"}
OWN_GELU = {"spellings": {"gelu": "runtime"}, "target": "onnxruntime"}


def linear(bias="5", weight="4,5"):
    return f"""(float[N,3,4] x) => (float[N,3,5] y) <float[{weight}] w = random, float[{bias}] b = random> {{
        p = MatMul(x, w) y = Add(p, b) }}"""


def gemm(attributes="", more=""):
    return f"""(float[4,4] x) => (float[4,4] y{", float[4,4] z" * bool(more)})
        <float[4,4] w = random, float[4] b = random> {{ y = Gemm{attributes}(x, w, b) {more} }}"""


def conv(attributes="", weight="6,4,1,1", sizes="5,7"):
    return f"""(float[N,4,{sizes}] x) => (float[N,6,?,?] y) <float[{weight}] w = random, float[6] b = random> {{
        y = Conv{attributes}(x, w, b) }}"""


def gelu(attributes="", bias="4"):
    return (
        f"(float[N,3,4] x) => (float[N,3,4] y) <float[{bias}] b = random> {{ s = Add(x, b) y = Gelu{attributes}(s) }}"
    )


def reduced(op, batch="N", result="float"):
    return f"(float[{batch},4] x) => ({result}[{batch},1] y) {{ y = {op}(x) }}"


def centred(residual="Add", last="Sub"):
    return f"""(float[N,3,4] x, float[N,3,4] z) => (float[N,3,4] y) {{
        s = {residual}(x, z) m = ReduceMean<axes=[2]>(s) y = {last}(s, m) }}"""


@cases(
    rewrites("linear_as_gemm", linear(), "Flatten Gemm Reshape", **GEMM),
    declines("linear_as_gemm", "not asked for", linear()),
    declines("linear_as_gemm", "a bias for each row", linear(bias="3,5"), **GEMM),
    declines("linear_as_gemm", "a batch of weights", linear(weight="1,4,5"), **GEMM),
    rewrites("linear_as_matmul", gemm("<transB=1>"), "MatMul Add", **MATMUL),
    declines("linear_as_matmul", "not asked for", gemm()),
    declines("linear_as_matmul", "scaled", gemm("<beta=2.0>"), **MATMUL),
    declines("linear_as_matmul", "transposed data", gemm("<transA=1>"), **MATMUL),
    declines("linear_as_matmul", "a shared weight", gemm("<transB=1>", "z = Mul(x, w)"), **MATMUL),
    rewrites("pointwise_as_matmul", conv(), "Reshape MatMul Add Reshape", **PIXELS),
    declines("pointwise_as_matmul", "not asked for", conv()),
    declines("pointwise_as_matmul", "a larger kernel", conv(weight="6,4,1,3"), **PIXELS),
    declines("pointwise_as_matmul", "strides", conv("<strides=[1,2]>"), **PIXELS),
    declines("pointwise_as_matmul", "padding", conv("<pads=[0,0,0,1]>"), **PIXELS),
    declines("pointwise_as_matmul", "groups", conv("<group=2>", "6,2,1,1"), **PIXELS),
    rewrites("use_runtime_gelu", gelu(), "com.microsoft::BiasGelu", 23, **OWN_GELU),
    rewrites("use_runtime_gelu", gelu('<approximate="tanh">'), "com.microsoft::FastGelu", 23, **OWN_GELU),
    rewrites("use_runtime_gelu", gelu(bias="3,1"), "Add com.microsoft::Gelu", 23, **OWN_GELU),
    rewrites("count_axes_forwards", reduced("ReduceMean<axes=[-1]>"), "ReduceMean", **OLD),
    rewrites("count_axes_forwards", reduced("ArgMax<axis=-1>", result="int64"), "ArgMax", **OLD),
    declines(
        "count_axes_forwards", "a release that takes them", reduced("ReduceMean<axes=[-1]>"), runtime_version="1.32"
    ),
    declines("count_axes_forwards", "never empty", reduced("ReduceMean<axes=[-1]>", batch=2), **OLD),
    declines("count_axes_forwards", "forwards already", reduced("ReduceMean<axes=[1]>"), **OLD),
    rewrites("shield_residual", centred(), "Sum ReduceMean Sub", **SUM),
    declines("shield_residual", "not asked for", centred()),
    rewrites("shield_residual", centred("Sum"), "Add ReduceMean Sub", spellings={"residuals": "add"}),
    declines("shield_residual", "Sum cannot broadcast", centred().replace("N,3,4] z", "1,3,4] z"), 7, **SUM),
    declines("shield_residual", "no norm", centred(last="Mul"), **SUM),
    declines("use_runtime_gelu", "not asked for", gelu(), 23, target="onnxruntime"),
)
def test_spellings(case):
    case.check()
