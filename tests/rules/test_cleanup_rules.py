from rule_cases import cases, declines, rewrites

X = "(float[N,4] x) => (float[N,4] y)"
IMAGE = "(float[N,2,6,6] x) => (float[N,2,H,W] y)"


@cases(
    rewrites("remove_dead_nodes", X + "{ a = Neg(x) b = Abs(a) y = Relu(x) }", "Relu"),
    declines(
        "remove_dead_nodes",
        "read in a branch",
        """(float[N] x, bool c) => (float[N] y) { a = Neg(x)
        y = If(c) <then_branch = t () => (float[N] p) { p = Abs(a) }, else_branch = e () => (float[N] q)
        { q = Relu(x) }> }""",
    ),
    rewrites("drop_unread_outputs", IMAGE + "{ y, i = MaxPool<kernel_shape=[2,2]>(x) }", "MaxPool"),
    declines(
        "drop_unread_outputs",
        "read",
        "(float[N,2,6] x) => (float[N,2,5] y, int64[N,2,5] i) { y, i = MaxPool<kernel_shape=[2]>(x) }",
    ),
    rewrites("merge_nodes", X + "{ n = Neg(x) a = Add(x, n) b = Add(n, x) y = Mul(a, b) }", "Neg Add Mul"),
    rewrites("merge_nodes", X + "{ a = Softmax(x) b = Softmax<axis=-1>(x) y = Mul(a, b) }", "Softmax Mul"),
    rewrites(
        "merge_nodes",
        """(float[N] x, bool c) => (float[N] y) {
        a = If(c) <then_branch = t () => (float[N] p) { p = Abs(x) }, else_branch = e () => (float[N] q)
        { q = Relu(x) }>
        b = If(c) <then_branch = t () => (float[N] r) { r = Abs(x) }, else_branch = e () => (float[N] s)
        { s = Relu(x) }>
        y = Add(a, b) }""",
        "If Abs Relu Add",
    ),
    declines("merge_nodes", "operand order", X + "{ n = Neg(x) a = Sub(x, n) b = Sub(n, x) y = Mul(a, b) }"),
    declines("merge_nodes", "attribute", X + "{ a = Elu<alpha=0.5>(x) b = Elu(x) y = Mul(a, b) }"),
    declines("merge_nodes", "random", X + "{ a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }"),
    declines(
        "merge_nodes",
        "random in a branch",
        """(float[N] x, bool c) => (float[N] y) {
        a = If(c) <then_branch = t () => (float[N] p)
        { p = RandomNormalLike(x) }, else_branch = e () => (float[N] q) { q = Relu(x) }>
        b = If(c) <then_branch = t () => (float[N] r)
        { r = RandomNormalLike(x) }, else_branch = e () => (float[N] s) { s = Relu(x) }>
        y = Sub(a, b) }""",
    ),
    rewrites(
        "merge_constants",
        X + "<float[2] k = {1, 2}, float[1] a = {3}, float[1] b = {3}> { m = Mul(x, a) y = Add(m, b) }",
        "Mul Add",
    ),
    declines(
        "merge_constants",
        "signed zero",
        X + "<float a = {0.0}, float b = {-0.0}> { m = Div(x, a) n = Div(x, b) y = Max(m, n) }",
    ),
    declines("merge_constants", "rank", X + "<float a = {3}, float[1] b = {3}> { m = Mul(x, a) y = Add(m, b) }"),
    declines(
        "merge_constants",
        "a default",
        "(float[N] x, float a = {3}) => (float[N] y) <float b = {3}> { m = Mul(x, b) y = Add(m, a) }",
    ),
)
def test_dead_and_duplicate_nodes(case):
    case.check()


@cases(
    rewrites(
        "remove_idle_view",
        "(float[N,1,1] x) => (float[N,1,1] y) { a = Transpose<perm=[0,2,1]>(x) y = Relu(a) }",
        "Relu",
    ),
    declines("remove_idle_view", "square", "(float[3,3] x) => (float[3,3] y) { a = Transpose(x) y = Relu(a) }"),
    rewrites("remove_identity", X + "{ a = Relu(x) y = Identity(a) }", "Relu"),
    declines("remove_identity", "an input that is an output", X + "{ y = Identity(x) }"),
    rewrites("remove_dropout", X + "{ a = Dropout(x) y = Relu(a) }", "Relu"),
    declines("remove_dropout", "mask", "(float[N] x) => (float[N] y, bool[N] m) { a, m = Dropout(x) y = Relu(a) }"),
    declines(
        "remove_dropout",
        "training",
        "(float[N] x, bool t) => (float[N] y) <float r = {0.5}> { a = Dropout(x, r, t) y = Relu(a) }",
    ),
    rewrites("remove_single_part", X + "{ a = Concat<axis=0>(x) b = Sum(a) y = Relu(b) }", "Relu"),
    declines("remove_single_part", "two", X + "{ y = Sum(x, x) }"),
    rewrites("remove_idle_repeat", X + "{ s = Shape(x) a = Expand(x, s) y = Relu(a) }", "Relu"),
    declines(
        "remove_idle_repeat",
        "another size",
        "(float[N] x, float[M] z) => (float[K] y) { s = Shape(z) a = Expand(x, s) y = Relu(a) }",
    ),
    rewrites("remove_idle_pad", X + "<int64[4] p = {0,0,0,0}> { a = Pad(x, p) y = Relu(a) }", "Relu"),
    declines("remove_idle_pad", "a shift", X + "<int64[4] p = {0,1,0,-1}> { a = Pad(x, p) y = Relu(a) }"),
    rewrites(
        "remove_neutral_operand",
        X + "<float[4] k = {1,1,1,1}, float z = {0}> { a = Mul(k, x) b = Add(a, z) y = Exp(b) }",
        "Exp",
    ),
    declines(
        "remove_neutral_operand",
        "enlarges",
        "(float[4] x) => (float[1,4] y) <float[1,1] k = {1}> { a = Mul(x, k) y = Exp(a) }",
    ),
    declines("remove_neutral_operand", "nearly zero", X + "<float k = {1e-9}> { a = Add(x, k) y = Exp(a) }"),
    declines("remove_neutral_operand", "wrong side", X + "<float k = {1}> { a = Div(k, x) y = Tanh(a) }"),
    declines(
        "remove_neutral_operand", "sign of zero", X + "<float k = {0}> { a = Add(x, k) b = Neg(a) y = Reciprocal(b) }"
    ),
    rewrites(
        "remove_idle_reduction", "(float[N,1] x) => (float[N,1] y) { a = ReduceMax<axes=[1]>(x) y = Exp(a) }", "Exp"
    ),
    declines(
        "remove_idle_reduction",
        "may be longer",
        "(float[N,M] x) => (float[N,1] y) { a = ReduceMax<axes=[1]>(x) y = Exp(a) }",
    ),
    rewrites("remove_idle_pool", IMAGE + "{ a = MaxPool<kernel_shape=[1,1]>(x) y = Exp(a) }", "Exp"),
    declines("remove_idle_pool", "stride", IMAGE + "{ a = MaxPool<kernel_shape=[1,1], strides=[2,2]>(x) y = Exp(a) }"),
    rewrites(
        "drop_empty_parts", "(float[2,4] x, float[0,4] e) => (float[4,4] y) { y = Concat<axis=0>(x, e, x) }", "Concat"
    ),
    declines(
        "drop_empty_parts",
        "may be empty",
        "(float[2,4] x, float[P,4] e) => (float[T,4] y) { y = Concat<axis=0>(x, e) }",
    ),
)
def test_no_ops(case):
    case.check()


def cast_chain(
    source, middle, last, names=("float", "uint8", "int8", "", "", "int32", "int64", "", "bool", "float16", "double")
):
    return f"""({names[source - 1]}[N] x) => ({names[last - 1]}[N] y)
    {{ a = Cast<to={middle}>(x) b = Cast<to={last}>(a) y = Identity(b) }}"""


@cases(
    rewrites("remove_idle_cast", X + "{ a = Cast<to=1>(x) y = Relu(a) }", "Relu"),
    declines("remove_idle_cast", "another type", "(float[N] x) => (double[N] y) { y = Cast<to=11>(x) }"),
    rewrites("resolve_cast_like", "(int64[N] k, float[N] x) => (float[N] y) { y = CastLike(k, x) }", "Cast"),
    rewrites("merge_casts", cast_chain(1, 11, 1), "Identity"),
    rewrites("merge_casts", cast_chain(9, 7, 1), "Cast Identity"),
    rewrites("merge_casts", cast_chain(2, 1, 7), "Cast Identity"),
    declines("merge_casts", "rounds", cast_chain(1, 10, 1)),
    declines("merge_casts", "truncates", cast_chain(1, 7, 1)),
    declines("merge_casts", "wraps", cast_chain(7, 6, 7)),
    declines("merge_casts", "loses the sign", cast_chain(3, 2, 7)),
    declines("merge_casts", "too few digits", cast_chain(6, 1, 6)),
)
def test_casts(case):
    case.check()


BRANCHES = """<then_branch = t () => (float[N,4] p) <float k = {2}>
    { p = Mul(x, k) }, else_branch = e () => (float[N,4] q) { q = Abs(x) }>"""
BODY = "<body = b (int64 i, bool c, float[N,4] s) => (bool d, float[N,4] t) { d = Identity(c) t = Neg(s) }>"
CHUNKS = "(float[N,5] x) => (float[N,M] y) <int64 two = {2}, int64 last = {-1}> { s = SplitToSequence<axis=1>(x, two) "


@cases(
    rewrites("inline_known_branch", X + f"<bool c = {{1}}> {{ y = If(c) {BRANCHES} }}", "Mul"),
    rewrites(
        "inline_known_branch", X + f"<int64 m = {{0}}> {{ n = Size(x) c = Less(n, m) y = If(c) {BRANCHES} }}", "Abs"
    ),
    declines(
        "inline_known_branch",
        "depends on a size",
        X + f"<int64 m = {{9}}> {{ n = Size(x) c = Less(n, m) y = If(c) {BRANCHES} }}",
    ),
    rewrites(
        "remove_idle_loop", X + f"<int64 n = {{0}}, bool go = {{1}}> {{ a = Loop(n, go, x) {BODY} y = Exp(a) }}", "Exp"
    ),
    declines("remove_idle_loop", "runs", X + f"<int64 n = {{1}}, bool go = {{1}}> {{ y = Loop(n, go, x) {BODY} }}"),
    rewrites("pick_from_sequence", CHUNKS + "y = SequenceAt(s, last) }", "Split"),
    rewrites(
        "pick_from_sequence",
        X
        + """<int64 z = {0}> { e = SequenceEmpty() a = Neg(x) s = SequenceInsert(e, x)
        t = SequenceInsert(s, a, z) u = SequenceErase(t) y = SequenceAt(u, z) }""",
        "Neg",
    ),
    declines(
        "pick_from_sequence",
        "unknown length",
        "(float[N] x) => (float[M] y) <int64 z = {0}> { s = SplitToSequence(x) y = SequenceAt(s, z) }",
    ),
    rewrites(
        "count_sequence", "(float[N,5] x) => (int64 y) { s = SplitToSequence<axis=1>(x) y = SequenceLength(s) }", ""
    ),
    declines(
        "count_sequence",
        "unknown length",
        "(float[N,5] x) => (int64 y) { s = SplitToSequence(x) y = SequenceLength(s) }",
    ),
    rewrites("concatenate_members", CHUNKS + "y = ConcatFromSequence<axis=1>(s) }", "Split Concat"),
    declines(
        "concatenate_members",
        "more nodes",
        """(float[N] x, float[N] z) => (float[2,N] y)
        { s = SequenceConstruct(x, z) y = ConcatFromSequence<axis=0, new_axis=1>(s) }""",
    ),
)
def test_control_flow_and_sequences(case):
    case.check()
