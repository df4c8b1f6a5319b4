"""The keys of a JSON report, as programs that read it rely on them."""

NAMED_BY_THE_MODEL = {
    *("op_counts", "rules", "weight_bytes", "kept", "schemes", "sensitivity"),
    *("ops", "left_alone", "precisions", "spellings", "layers", "tensors", "removed"),
}
"""The keys of these objects are the names of ops, rules and layers, or depend on timings."""


def keys(data, path=""):
    """Each nested key, with whether it holds a list, an object or a plain value."""
    if isinstance(data, list):
        return {f"{path}[]"}.union(*(keys(item, f"{path}[]") for item in data))
    if isinstance(data, dict) and path.rpartition(".")[2] not in NAMED_BY_THE_MODEL:
        return {f"{path}."}.union(*(keys(item, f"{path}.{key}") for key, item in data.items()))
    return {path}
