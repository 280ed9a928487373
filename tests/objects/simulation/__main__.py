import logging
import sys

from tests.objects.simulation import simulate

logging.getLogger("zlink").setLevel(logging.ERROR)
first, count = map(int, sys.argv[1:3])
failed = False
for seed in range(first, first + count):
    for faults in (False, True):
        try:
            outcome = simulate(seed, faults=faults)
        except Exception as error:
            outcome, failed = repr(error), True
        print(f"seed {seed}, faults={faults}: {outcome}", flush=True)
sys.exit(failed)
