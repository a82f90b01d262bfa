"""Print the Boutiques descriptor of the argument parser. `make boutiques.json` saves it."""

import argparse
import json

from bids_cad import __version__
from bids_cad.cli.options import build_parser
from bids_cad.workflows.anat import SCAN_GB

# Boutiques requires a File input to exist, so paths that the command creates are typed as strings.
OUTPUT_PATH_ARGUMENTS = {"output_dir", "work_dir", "database_dir"}
OUTPUTS = {
    "derivatives_dir": ("The derivatives", "[OUTPUT_DIR]"),
    "reports": ("Each participant's report", "[OUTPUT_DIR]/sub-*.html"),
    "group_reports": ("Each analysis's report", "[OUTPUT_DIR]/group/*/report.html"),
}


def describe_action(action):
    """Return the Boutiques input that corresponds to the argparse `action`."""
    metavar = action.metavar or ""
    entry = {
        "id": action.dest,
        "name": action.option_strings[-1 if action.option_strings[0][1] != "-" else 0]
        if action.option_strings
        else action.dest,
        "description": action.help % (),
        "value-key": f"[{action.dest.upper()}]",
        "optional": bool(action.option_strings),
        "type": "String",
    }
    if action.option_strings:
        entry["command-line-flag"] = entry["name"]
    if action.nargs == 0:
        entry["type"] = "Flag"
    elif action.type in (int, float):
        entry |= {"type": "Number", "integer": action.type is int}
    elif metavar.endswith(("FILE", "DIR")) and action.dest not in OUTPUT_PATH_ARGUMENTS:
        entry["type"] = "File"
    elif action.choices or (metavar.startswith("{") and action.type is None):
        entry["value-choices"] = list(action.choices or metavar.strip("{}").split(","))
    return entry | ({"list": True} if action.nargs in ("+", "*") else {})


def build_descriptor():
    """Return the whole descriptor as a JSON-serializable dictionary."""
    parser = build_parser()
    exiting_action_types = argparse._HelpAction | argparse._VersionAction
    inputs = [
        describe_action(action) for action in parser._actions if not isinstance(action, exiting_action_types)
    ]
    return {
        "name": parser.prog,
        "description": parser.description,
        "author": "The bids-cad developers",
        "tool-version": __version__,
        "schema-version": "0.5",
        "command-line": " ".join([parser.prog, *(entry["value-key"] for entry in inputs)]),
        "container-image": {"type": "docker", "image": "bids-cad:latest", "entrypoint": True},
        "inputs": inputs,
        "output-files": [
            {"id": key, "name": name, "path-template": path, "optional": "*" in path, "list": "*" in path}
            for key, (name, path) in OUTPUTS.items()
        ],
        "suggested-resources": {"cpu-cores": 2, "ram": 2 * SCAN_GB + 1},
        "tags": {"domain": ["neuroimaging", "mri"], "bids": True},
    }


if __name__ == "__main__":
    print(json.dumps(build_descriptor(), indent=2))
