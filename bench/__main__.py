import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import (
    agreement,
    end_to_end,
    fused,
    host,
    indexing,
    inputs,
    machine,
    methods,
    peer,
    scaling,
    sharing,
    streaming,
    traffic,
    trials,
)
from bench.setting import SIZES, Setting
from bench.table import Figure, Row, markdown
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError, first_line, suggest
from fastdg.config import load_config
from fastdg.runtime.allocator import keep_freed_memory
from fastdg.runtime.device import choose_runtime

Part = Callable[[Setting], Iterable[Row]]

LAST_START = 35  # seconds before the time is up
# Each of these can take all the time.
ON_REQUEST = {"scaling", "indexing", "methods", "sharing", "streaming", "traffic", "trials"}


def limits(setting: Setting) -> Iterator[Row]:
    rates = [machine.matrix_rate(setting.runtime, rounds=1) / 1e9 for _ in range(setting.sizes.rounds)]
    products = Figure(f"{setting.runtime.precision} matrix products", rates, "GFLOP/s")
    yield Row("the machine", [products, Figure("memory bandwidth", [setting.bandwidth / 1e9], "GB/s")])


def parts(setting: Setting) -> dict[str, Part]:
    """Those with a target come first, in case time runs out. One may be a share of an earlier one's step."""
    first, second, third, *others = (
        {f"{case.method}/{case.network}/{case.data}": partial(end_to_end.measure, case=case)}
        for case in end_to_end.cases(setting)
    )
    cheap: dict[str, Part] = {"decoding": inputs.decoding, "kernels": fused.kernels, "agreement": agreement.measure}
    order: dict[str, Part] = {"limits": limits, **first, **cheap, **second, **third, "covariance": fused.covariance}
    order |= {name: part for case in others for name, part in case.items()}
    return order | {
        "host": host.measure,
        "host/loader": host.with_loader,
        "executors": inputs.executors,
        "exchange": scaling.exchange,
        "scaling": scaling.measure,
        "indexing": indexing.measure,
        "methods": methods.measure,
        "sharing": sharing.measure,
        "streaming": streaming.measure,
        "traffic": traffic.measure,
        **{f"trials/{method}": partial(trials.measure, method=method) for method in trials.METHODS},
    }


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description="Measure fastdg beside two baselines.")
    parser.add_argument("--only", nargs="+", metavar="PART", help="the parts whose names begin so, such as dcaug_label")
    parser.add_argument("--out", type=Path, default=Path("runs/bench.json"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="leave out the parts that would start too late")
    parser.add_argument("--pacs", type=Path, metavar="ROOT", help="real PACS files, in place of generated ones")
    parser.add_argument("--pretrained", action="store_true", help="download a1_in1k weights, in place of random ones")
    parser.add_argument("--peer", type=Path, metavar="DIR", help="also time this checkout of Masseeh/DCAug")
    parser.add_argument("--device", default="auto", help="as train.device")
    parser.add_argument("--precision", default="auto", help="as train.precision, for fastdg and the careful baseline")
    for size in ("image-size", "per-domain", "rounds", "turn", "files", "streamed"):
        parser.add_argument(f"--{size}", type=int, metavar="N", help="in place of this device's size")
    return parser.parse_args(argv)


def run(arguments: argparse.Namespace, folder: Path) -> int:
    start = time.monotonic()
    keys = [f"train.device={arguments.device}", f"train.precision={arguments.precision}"]
    runtime = choose_runtime(load_config("pacs", keys).train)
    if runtime.device.type == "cpu":
        keep_freed_memory()
    sizes = SIZES[runtime.device.type]
    given = {name: value for name, value in vars(arguments).items() if hasattr(sizes, name) and value is not None}
    if any(value < 1 for value in given.values()):
        raise UserError(f"sizes must be at least 1, not {given}.")
    setting = Setting(runtime, replace(sizes, **given), folder, arguments.pacs, arguments.pretrained, arguments.peer)
    if setting.peer:
        peer.check_checkout(setting.peer, setting.sizes.image_size)
    chosen = parts(setting)
    for wanted in arguments.only or ():
        if not any(name.startswith(wanted) for name in chosen):
            raise UserError(f"unknown part '{wanted}'. {suggest(wanted, chosen)}")
    prefixes = tuple(arguments.only or [name for name in chosen if name.partition("/")[0] not in ON_REQUEST])
    chosen = {name: part for name, part in chosen.items() if name.startswith(prefixes)}
    if setting.peer and not any(name.startswith("dcaug_label") and name.endswith("/pacs") for name in chosen):
        raise UserError("--peer is timed beside dcaug_label on PACS, which --only leaves out.")

    # No path, so that the file can be published as it is.
    about = machine.describe(runtime) | {"sizes": asdict(setting.sizes), "parts": list(chosen)}
    about |= {"real_files": bool(setting.pacs), "pretrained": setting.pretrained}
    about |= {"peer_commit": machine.commit_of(setting.peer)} if setting.peer else {}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for name, part in chosen.items():
        print(f"{time.monotonic() - start:4.0f} s  {name}", file=sys.stderr)
        try:
            if time.monotonic() - start > 60 * arguments.minutes - LAST_START:
                rows.append(Row(name, problem="not run: out of time. Raise --minutes"))
            else:
                rows.extend(part(setting))
        except UserError:
            raise
        except Exception as error:  # on a machine that is new to fastdg, the other parts are still worth having
            traceback.print_exc()
            rows.append(Row(name, problem=f"failed: {first_line(error)}"))
        report = about | {"seconds": time.monotonic() - start, "rows": list(map(asdict, rows))}
        write_atomically(arguments.out, json.dumps(report, indent=1, ensure_ascii=False).encode())

    where = f"{about['device']}, {about['cores']} cores of {about['processor']}, {runtime.precision}"
    print(f"{where}, {setting.sizes.image_size} px\n\n{markdown(rows)}")
    print(f"{time.monotonic() - start:4.0f} s  wrote {arguments.out}", file=sys.stderr)
    return int(any(row.problem.startswith(("failed", "not run")) for row in rows))


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    with TemporaryDirectory(prefix="fastdg-bench-") as folder:
        try:
            return run(arguments, Path(folder))
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2


if __name__ == "__main__":
    raise SystemExit(main())
