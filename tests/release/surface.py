"""Prints what a program can use of the package: names with their parameters, commands with their flags.

With names on standard input it looks those up, wherever they are defined now.
"""

import ast
import importlib
import inspect
import json
import sys
from enum import Enum
from pathlib import Path

import typer

import nri_plugin
from nri_plugin.cli.main import app

ROOT = Path(nri_plugin.__file__).parent
NOT_IMPORTABLE = {"nri_plugin.host.job_objects", "nri_plugin.topology.windows"}  # on Linux


def defined(body):
    for node in body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Assign() | ast.AnnAssign():
                yield from (each.id for each in stored(node) if isinstance(each, ast.Name))


def stored(node):
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [each for target in targets for each in getattr(target, "elts", [target])]


def set_on_self(tree):
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign))
    targets = (each for node in assignments for each in stored(node) if isinstance(each, ast.Attribute))
    return {each.attr for each in targets if getattr(each.value, "id", "") == "self"}


def public_names():
    for file in sorted(ROOT.rglob("*.py")):
        module = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
        if "._" in module or module.endswith("_pb2") or module in NOT_IMPORTABLE:
            continue
        body = ast.parse(file.read_text()).body
        names = [name for name in defined(body) if name != "log" and len(name) > 1]  # not type variables
        for node in (node for node in body if isinstance(node, ast.ClassDef)):
            names += [f"{node.name}.{member}" for member in {*defined(node.body), *set_on_self(node)}]
        yield from (f"{module}:{name}" for name in names if "._" not in f".{name}")


def describe(name):
    """None if it has gone."""
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError:
        return None
    for part in path.split("."):
        if not hasattr(found, part):
            return {} if inspect.isclass(found) and part in instance_attributes(found) else None
        found = getattr(found, part)
    if isinstance(found, Enum):
        return {"value": found.value} if isinstance(found, str) else {}
    if not (inspect.isfunction(inspect.unwrap(found)) or inspect.ismethod(found) or inspect.isclass(found)):
        return {}
    try:
        parameters = inspect.signature(found).parameters.values()
    except ValueError:
        return {}
    return {
        "async": inspect.iscoroutinefunction(found),
        "parameters": [[each.name, each.kind.name, each.default is not each.empty] for each in parameters],
    }


def instance_attributes(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("nri_plugin")]
    return {
        name
        for base in ours
        for name in (*inspect.get_annotations(base), *set_on_self(ast.parse(inspect.getsource(base))))
    }


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, parameter.envvar):
                yield f"{name} {flag or ''}".strip()


if __name__ == "__main__":
    names = sys.stdin.read().split() or public_names()
    json.dump({"names": {name: describe(name) for name in names}, "flags": list(flags())}, sys.stdout)
