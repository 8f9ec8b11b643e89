"""The commands `python -m fsdpc info` and `python -m fsdpc check`."""

import argparse
import json
import signal
import sys

from fsdpc import _info
from fsdpc._check import command as check


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fsdpc")
    commands = parser.add_subparsers(dest="command", required=True)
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
    print(json.dumps(info, indent=2) if arguments.json else _info.as_text(info))


if __name__ == "__main__":
    _main()
