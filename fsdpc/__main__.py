"""The commands of `python -m fsdpc`: `run`, `info` and `check`."""

import argparse
import json
import signal
import sys

from fsdpc import _run


def _main() -> None:
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in (["-h"], ["--help"]):
        return _run.run(sys.argv[2:])  # the rest is the program's, as it stands

    from fsdpc import _info  # these load torch
    from fsdpc._check import command as check

    parser = argparse.ArgumentParser(prog="python -m fsdpc")
    commands = parser.add_subparsers(dest="command", required=True)
    purpose = "run a program with fsdpc's fully_shard in the place of torch's"
    commands.add_parser("run", help=purpose, description=purpose, usage=_run.USAGE)
    command = commands.add_parser("info", help="print versions, and what is built and usable here")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    check.add_options(commands.add_parser("check", help="prove and time fsdpc on this machine"))
    arguments = parser.parse_args()
    try:
        if arguments.command == "check":
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up as on Ctrl-C
            sys.exit(check.run(arguments))
        info = _info.gather_info()
    except ValueError as error:  # a bad option, or a bad setting in the environment
        parser.error(str(error))
    return print(json.dumps(info, indent=2) if arguments.json else _info.as_text(info))


if __name__ == "__main__":
    _main()
