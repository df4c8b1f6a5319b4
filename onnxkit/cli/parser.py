"""Parses the command line. Each command gets the flags that the table of options lists for it."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from onnxkit.cli import commands
from onnxkit.options import table
from onnxkit.options.rows import OptionSpec

_EXAMPLES = """examples:
  onnxkit slim model.onnx       write model.slim.onnx, verified against the original
  onnxkit inspect model.onnx    its inputs, outputs, ops, parameters and FLOPs
  onnxkit slim --help           the flags of one command
"""


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """The `command`, its positional arguments, and its flags as `given`: pairs of name and value, in their order."""
    parser = argparse.ArgumentParser(
        "onnxkit",
        description="Simplify, edit, quantise and compare ONNX models, and verify each result.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    if arguments and arguments[0] in commands.names():
        return _add_command(subparsers, arguments[0]).parse_intermixed_args(arguments[1:])  # files may follow flags
    for name in commands.names():
        _add_command(subparsers, name)
    return parser.parse_args(arguments)


def _add_command(subparsers: argparse._SubParsersAction[argparse.ArgumentParser], name: str) -> argparse.ArgumentParser:
    module = commands.module_of(name)
    parser = subparsers.add_parser(
        name,
        help=module.SUMMARY,
        description=module.SUMMARY,
        epilog=module.EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=name, given=[])
    module.add_positionals(parser)
    flags = [option for option in table.options_of(name) if option.flags]
    for group in table.GROUPS:
        section = parser.add_argument_group(group.title)  # the help leaves out an empty one
        for option in flags:
            if option.group == group.title:
                section.add_argument(*option.flags, **_argparse_keywords(option, name))
    return parser


def _argparse_keywords(option: OptionSpec, command: str) -> dict[str, Any]:
    common = {
        "action": _AppendToGiven,
        "dest": option.name,
        "default": argparse.SUPPRESS,
        "required": command in option.required_by,
        "help": option.help_for(command),
    }
    if option.kind.parse is None:
        return common | {"nargs": 0, "const": not option.default}
    return common | {"type": _argument_type(option.kind.parse, option.kind.form), "metavar": option.metavar}


def _argument_type(parse: Callable[[str], Any], form: str) -> Callable[[str], Any]:
    def parsed(word: str) -> Any:
        try:
            return parse(word)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {form}, not {word!r}") from None

    return parsed


class _AppendToGiven(argparse.Action):
    """Keeps all flags in one list, because the order of the edits matters."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *values: Any, **_: Any) -> None:
        value = self.const if self.nargs == 0 else values[0]
        namespace.given = [*namespace.given, (self.dest, value)]


class _ShowVersion(argparse.Action):
    """Unlike argparse's own action, it reads the package's metadata only when asked, which is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"onnxkit {version('onnxkit')}")
        parser.exit()
