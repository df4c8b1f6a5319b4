from rule_cases import cases, declines, rewrites

GATHER = "(%s[n] x) => (float[n,2] y) <float[9,2] w = random> { i = Cast<to=7>(x) y = Gather(w, i) }"
ORDER = """(float[n,3,4,4] x) => (float[n,3,3,3] y) <float[3,%d,2,2] w = random, int64[3] i = {%s}> {
    g = Gather<axis=1>(x, i) y = Conv<group=%d>(g, w) }"""
SHIFT = """(%s[n,3,4,4] x) => (float[n,2,?,?] y) <float[2,3,2,2] w = random, float[3,1,1] mean = {124, 116, %d}> {
    f = Cast<to=1>(x) s = Sub(f, mean) y = Conv%s(s, w) }"""


@cases(
    rewrites("gather_by_int32", GATHER % "int32", "Gather"),
    declines("gather_by_int32", "a type that Gather lacks", GATHER % "int16"),
    rewrites("fold_channel_order", ORDER % (3, "1,2,0", 1), "Conv"),
    declines("fold_channel_order", "a channel twice", ORDER % (3, "1,1,0", 1)),
    declines("fold_channel_order", "groups", ORDER % (1, "2,1,0", 3)),
    rewrites("fold_pixel_shift", SHIFT % ("uint8", 104, ""), "Cast Conv"),
    declines("fold_pixel_shift", "padding", SHIFT % ("uint8", 104, "<pads=[1,0,0,0]>")),
    declines("fold_pixel_shift", "padding by name", SHIFT % ("uint8", 104, '<auto_pad="SAME_UPPER">')),
    declines("fold_pixel_shift", "no pixels", SHIFT % ("int32", 104, "")),
    declines("fold_pixel_shift", "a large shift", SHIFT % ("uint8", 9000, "")),
)
def test_rule(case):
    case.check()
