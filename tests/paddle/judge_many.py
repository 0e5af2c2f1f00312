"""Run judge.py on each argument list of a JSON array on stdin, so that Paddle is imported once."""

import json
import sys

import judge

for arguments in json.load(sys.stdin):
    sys.argv = ["judge.py", *arguments]
    judge.cli()
