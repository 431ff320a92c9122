"""Prints every command's arguments and options as JSON. It runs under either version."""

import json
import re

import typer

import mps_agent
from mps_agent.cli.app import build


def default_of(option):
    if option.default not in (None, False):
        return str(option.default)
    stated = re.search(r"Default: (.*)\.$", option.help or "")
    return stated and stated[1]


def describe(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    found = {"arguments": [[each.required, each.nargs] for each in arguments]}
    for option in (each for each in command.params if each.param_type_name == "option"):
        automatic = f"MPS_AGENT_{option.name.upper()}" if option.allow_from_autoenv else None
        for spelling in (*option.opts, *option.secondary_opts):
            found[spelling] = {
                "takes_a_value": not option.is_flag,
                "turns_off": spelling in option.secondary_opts,
                "repeatable": option.multiple,
                "required": option.required,
                "variable": option.envvar or automatic,
                "default": default_of(option),
            }
    return found


commands = typer.main.get_command(build()).commands
described = {name: describe(command) for name, command in commands.items()}
print(json.dumps({"file": mps_agent.__file__, "commands": described}))
