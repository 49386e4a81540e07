"""`fastdg doctor [--json FILE]`"""

import argparse
import json
from dataclasses import asdict

from fastdg.cli.arguments import AddParser, command
from fastdg.common.errors import TrainingError, listed
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path
from fastdg.doctor import FORMAT, examine, versions

NAME_WIDTH = 33


def register(add_parser: AddParser) -> None:
    about = "check what runs on this machine, whether its values are right, and how fast it is"
    parser = command(add_parser, "doctor", run, about, " It takes under five minutes.")
    parser.add_argument("--json", metavar="FILE", type=user_path, help="also write the findings, for a bug report")


def run(arguments: argparse.Namespace) -> None:
    out = arguments.json and OutputFile(arguments.json, "json", arguments.force)
    installed, findings = versions(), []
    print(", ".join(f"{name} {version}" for name, version in installed.items()), flush=True)
    for finding in examine():
        findings.append(finding)
        print(f"{finding.status:<8}{finding.name:<{NAME_WIDTH}}  {finding.text}", flush=True)
    if out:
        report = {"format": FORMAT, "versions": installed, "findings": list(map(asdict, findings))}
        out.write(json.dumps(report, indent=2).encode())
    if faults := [finding.name for finding in findings if finding.is_fault]:
        raise TrainingError(f"these are wrong or have failed: {listed(faults, '; ')}.")
