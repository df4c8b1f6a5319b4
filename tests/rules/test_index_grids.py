from rule_cases import cases, declines, rewrites

PORTS = "float[b,t] mask, float[{rows},{columns}] like"
NUMBERS = (
    "int64 zero = {0}, int64 one = {1}, int64[4] down = {-1,1,1,1}, int64[4] across = {1,1,1,-1}, int64[1] last = {-1}"
)
GRID = """
    sizes = Shape(like)  height = Gather(sizes, zero)  width = Gather(sizes, one)
    r = Range(zero, height, one)  c = Range({start}, width, one)
    rows = Reshape(r, down)  columns = Reshape(c, across)
"""


def flat(rows="b", columns="t", start="zero", stride="stride"):
    return f"""({PORTS.format(rows=rows, columns=columns)}) => (float[?,?,?,?,?] y) <{NUMBERS}> {{
        {GRID.format(start=start)}
        own = Shape(mask)  stride = Gather(own, one)  starts = Mul(rows, {stride})  places = Add(columns, starts)
        line = Flatten<axis=2>(mask)  y = Gather(line, places)
    }}"""


def paired(rows="b", columns="t", order="p, q"):
    return f"""({PORTS.format(rows=rows, columns=columns)}) => (float[?,?,?,?] y) <{NUMBERS}> {{
        {GRID.format(start="zero")}
        both = Add(rows, columns)  grid = Shape(both)
        all_rows = Expand(rows, grid)  all_columns = Expand(columns, grid)
        p = Unsqueeze(all_rows, last)  q = Unsqueeze(all_columns, last)  places = Concat<axis=-1>({order})
        y = GatherND(mask, places)
    }}"""


def constant(places):
    return f"(float[2,3] x) => (float[2,2] y) <int64[2,2,2] i = {{{places}}}> {{ y = GatherND(x, i) }}"


@cases(
    rewrites("untangle_flat_gather", flat(), "Unsqueeze"),
    rewrites("untangle_flat_gather", flat(columns="k"), "Shape Gather Range Gather Unsqueeze"),
    declines("untangle_flat_gather", "columns from 1", flat(start="one")),
    declines("untangle_flat_gather", "rows that overlap", flat(stride="one")),
    declines("untangle_flat_gather", "columns that may run into the next row", flat(rows=2, columns=2)),
    rewrites("untangle_grid_gather", paired(), "Unsqueeze"),
    rewrites("untangle_grid_gather", constant("0,0, 0,1, 1,0, 1,1"), "Gather"),
    declines("untangle_grid_gather", "a transpose", constant("0,0, 1,0, 0,1, 1,1")),
    declines("untangle_grid_gather", "a diagonal", paired(rows=2, columns=2, order="q, q")),
)
def test_rule(case):
    case.check()
