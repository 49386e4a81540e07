"""`fastdg data check ROOT` and `fastdg data download NAME ROOT`"""

import argparse
import json
import logging
import re
from dataclasses import replace
from urllib.parse import urlsplit

from fastdg.cli.arguments import PICTURES, AddParser, add_force, output_file
from fastdg.cli.findings import describe
from fastdg.common.errors import UserError, suggest
from fastdg.common.paths import user_path
from fastdg.config.checks import build, check_combination
from fastdg.config.loading import parse_arguments
from fastdg.config.schema import DataConfig
from fastdg.data.benchmarks import BENCHMARKS, differences
from fastdg.data.wilds import TEST, WHERE_TO_GET, WILDS

log = logging.getLogger(__name__)


def register(add_parser: AddParser) -> None:
    parser = add_parser("data", help="check a data set, or download a benchmark")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    about = "Show what training would see, and what is wrong with it. Exits 2 if training would refuse the data."
    check = commands.add_parser("check", help="counts, bad files and leaks", description=about)
    check.add_argument("root", metavar="ROOT", help="as data.root")
    about = "data keys, such as data.target=sketch"
    check.add_argument("settings", metavar="key=value", nargs="*", default=[], help=about)
    check.add_argument("--json", action="store_true", help="everything, in full, for a program")
    check.add_argument("--decode", action="store_true", help="decode every image, and not just its header")
    check.add_argument("--sheet", metavar="FILE", type=user_path, help="draw a contact sheet, as .png or .jpg")
    add_force(check)
    check.set_defaults(run=run_check)

    about = "Fetch a benchmark, verify it and lay it out. The same command resumes."
    fetch = commands.add_parser("download", help="a benchmark, verified and laid out", description=about)
    fetch.add_argument("name", metavar="NAME", help=", ".join(BENCHMARKS))
    fetch.add_argument("root", metavar="ROOT", type=user_path, help="the folder to make, which is then data.root")
    about = "use this file, or the files in this folder, and download only the rest"
    fetch.add_argument("--archive", metavar="FILE", type=user_path, action="extend", nargs="+", default=[], help=about)
    fetch.add_argument("--mirror", metavar="URL", help="download from URL/<file name>")
    fetch.add_argument("--no-verify", action="store_true", help="accept files without the published checksums")
    fetch.set_defaults(run=run_download)


def run_check(arguments: argparse.Namespace) -> None:
    from fastdg.data.index.building import build_index
    from fastdg.data.inspect.check import after_decoding, check
    from fastdg.data.inspect.sheet import draw_sheet, save_picture
    from fastdg.data.layouts.wilds import wilds_in
    from fastdg.data.synthetic import data_root

    settings = parse_arguments(arguments.settings)
    config = build(settings)
    is_wilds = wilds_in(user_path(data_root(arguments.root)), config.data)
    if is_wilds and config.data.target in (None, TEST) and settings.get("data.split", "official") == "official":
        config = build({"data.split": "official", "data.target": TEST} | settings)  # as its shipped config has them
    check_combination(config)
    sheet = arguments.sheet and output_file("--sheet", arguments.sheet, PICTURES, arguments.force)
    index = build_index(data_root(arguments.root), config.data)
    if arguments.decode:
        index = after_decoding(index)
    findings = check(index, config.data, config.seed)
    print(json.dumps(findings, indent=1) if arguments.json else describe(findings, config.data.targets), flush=True)
    if sheet:
        save_picture(draw_sheet(replace(index, pixel_range=findings["pixel_range"])), sheet)
        log.info("drew %s", arguments.sheet)
    if findings["refusal"]:
        raise UserError(findings["refusal"])


def run_download(arguments: argparse.Namespace) -> None:
    from fastdg.data.download import download
    from fastdg.data.index.building import build_index

    names = {name.replace("_", ""): name for name in BENCHMARKS}
    if wilds := WILDS.get(arguments.name.lower()):
        raise UserError(f"fastdg does not download WILDS's data. Get {wilds.folder} from {WHERE_TO_GET}.")
    if not (name := names.get(re.sub(r"[-_ ]", "", arguments.name.lower()))):
        raise UserError(f"unknown benchmark '{arguments.name}'. {suggest(arguments.name, BENCHMARKS)}")
    mirror = arguments.mirror
    if mirror and urlsplit(mirror).scheme not in ("http", "https"):
        raise UserError(f"--mirror {mirror} must begin with http:// or https://. For a folder, use --archive.")
    download(name, arguments.root, arguments.archive, mirror, verify=not arguments.no_verify)

    benchmark = BENCHMARKS[name]
    index = build_index(arguments.root, DataConfig(pixels="plain"))
    if unlike := differences(benchmark, index.counts()):
        log.warning("unlike the published %s, %s. %s", benchmark.title, "; ".join(unlike), benchmark.note)
    print(f"{benchmark.title}: {len(index.files):,} images of {len(index.classes)} classes in {arguments.root}")
