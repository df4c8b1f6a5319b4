"""A rule's test cases: models that it rewrites, and near misses that it leaves alone. All are run before and after."""

from dataclasses import dataclass, field

import pytest
from models import ops, parse

import onnxkit
from onnxkit.testing import assert_declines, assert_rewrites

_TIDYING = ("remove_dead_nodes", "fold_constants")


@dataclass
class Case:
    rule: str
    text: str
    left: str | None
    """The ops that remain, or None for a near miss."""
    opset: int = 17
    options: dict = field(default_factory=dict)
    why: str = ""

    def check(self):
        rule, options = onnxkit.DEFAULT_RULES[self.rule], dict(self.options)
        model = parse("g " + self.text, self.opset, options.pop("domains", None))
        helpers = [onnxkit.DEFAULT_RULES[name] for name in (*_TIDYING, *options.pop("after", ())) if name != self.rule]
        if self.left is None:
            assert_declines(rule, model, alongside=helpers, **options)
            return
        result = assert_rewrites(rule, model, alongside=helpers, **options)
        assert sorted(op for op, count in ops(result).items() for _ in range(count)) == sorted(self.left.split()), ops(
            result
        )


def rewrites(rule, text, left, opset=17, **options):
    return Case(rule, text, left, opset, options)


def declines(rule, why, text, opset=17, **options):
    return Case(rule, text, None, opset, options, why)


def cases(*listed):
    return pytest.mark.parametrize("case", listed, ids=[f"{case.rule} {case.why or case.left}" for case in listed])
