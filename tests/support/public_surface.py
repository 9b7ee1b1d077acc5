"""Lists the public surface, one fact a line. Run this file to add new facts to the stored list."""

import argparse
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

from detectron2 import modeling
from detectron2.config import CfgNode, get_cfg

from sgg_d2 import add_sgg_config, cli
from sgg_d2.modeling import RELATION_PREDICTOR_REGISTRY

ROOT = Path(__file__).resolve().parents[2]
STORED_LIST = ROOT / "tests/stored/public_surface.txt"
REGISTRIES = {
    "meta-architecture": modeling.META_ARCH_REGISTRY,
    "backbone": modeling.BACKBONE_REGISTRY,
    "anchor-generator": modeling.ANCHOR_GENERATOR_REGISTRY,
    "proposal-generator": modeling.PROPOSAL_GENERATOR_REGISTRY,
    "roi-heads": modeling.ROI_HEADS_REGISTRY,
    "relation-predictor": RELATION_PREDICTOR_REGISTRY,
}


def is_from_package(value):
    return getattr(value, "__module__", "").startswith("sgg_d2")


def documented_names():
    page = (ROOT / "docs/api.md").read_text()
    for module, names in re.findall(r"^\| `(sgg_d2\S*)` \|(.*)\|", page, re.M):
        for name in re.findall(r"`(\w+)`", names):
            yield f"{module}.{name}", getattr(importlib.import_module(module), name)


def parameter_facts(name, function):
    """What a call may pass, and what it must. A default is a fact only if it is a plain value."""
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(x for x in parameters if x.name not in ("self", "cls")):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        yield f"parameter {name} {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"position {name} {parameter.name} {position}"
        if parameter.default is parameter.empty:
            yield f"required {name} {parameter.name}"
        elif isinstance(parameter.default, (str, int, float, tuple, type(None))):
            yield f"default {name} {parameter.name} {parameter.default!r}"


def name_facts(name, value):
    yield f"name {name}"
    if inspect.isfunction(value):
        yield from parameter_facts(name, value)
    if not inspect.isclass(value):
        return
    bases = list(filter(is_from_package, value.__mro__))
    for member in {member for base in bases for member in vars(base)}:
        if member.startswith("_") and member not in ("__init__", "__call__"):
            continue
        yield f"name {name}.{member}"
        if inspect.isroutine(method := getattr(value, member)) and is_from_package(method):
            yield from parameter_facts(f"{name}.{member}", method)


def parser_of(*command):
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        try:
            cli.main([*command, "--help"])
        except SystemExit:
            return print_help.call_args.args[0]


def flag_facts():
    commands = next(x.choices for x in parser_of()._actions if x.dest == "command")
    for command in commands:
        for action in parser_of(command)._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield f"flag {command} {flag} takes {action.nargs}"
                yield from (f"choice {command} {flag} {choice}" for choice in action.choices or ())
                if action.required:
                    yield f"required {command} {flag}"


def config_values(node, prefix=""):
    for key, value in node.items():
        if isinstance(value, CfgNode):
            yield from config_values(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def public_surface():
    facts = set(flag_facts())
    for name, value in documented_names():
        facts.update(name_facts(name, value))
    cfg = get_cfg()
    stock_keys = dict(config_values(cfg))
    add_sgg_config(cfg)
    facts.update(f"key {key} {x!r}" for key, x in config_values(cfg) if key not in stock_keys)
    for kind, registry in REGISTRIES.items():
        facts.update(f"registered {kind} {name}" for name, x in registry if is_from_package(x))
    return facts


def stored_surface():
    return set(STORED_LIST.read_text().splitlines())


if __name__ == "__main__":
    STORED_LIST.touch()
    lines = sorted(stored_surface() | public_surface(), key=lambda x: (x.split()[1:], x))
    STORED_LIST.write_text("".join(f"{line}\n" for line in lines))
