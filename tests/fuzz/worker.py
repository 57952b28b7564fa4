"""Checks inputs in a process of one build: a line of hexadecimal in, a line of outcome out."""

import importlib
import logging
import signal
import sys

import psutil

from floodmark.compiled import build_name
from tests.fuzz import INPUT_TIMEOUT_S, RSS_MAX_MB

logging.disable()
check = importlib.import_module(sys.argv[1]).check
process = psutil.Process()
print(build_name(), flush=True)
for line in sys.stdin:
    signal.alarm(INPUT_TIMEOUT_S)  # Unhandled, so that it also ends a loop in compiled code.
    outcome = check(bytes.fromhex(line))
    signal.alarm(0)
    if process.memory_info().rss > RSS_MAX_MB << 20:
        sys.exit(f"More than {RSS_MAX_MB} MiB is in use.")
    print(ascii(outcome), flush=True)
