"""Runs each program named on standard input in a fork of this process, and prints its exit code.

The imports are paid for once, and still no program can see what another has done.
"""

import os
import runpy
import signal
import sys
from pathlib import Path

import zlink_trio

dir(zlink_trio)

for line in sys.stdin:
    program = Path(line.rstrip("\n"))
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    signal.alarm(60)
    os.chdir(program.parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(program.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    sys.argv = [str(program)]
    sys.path.insert(0, str(program.parent))
    runpy.run_path(str(program), run_name="__main__")
    break
