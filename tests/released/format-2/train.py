import sys
import time

from trainmark import timed

for _ in timed(range(10**6)):
    time.sleep(float(sys.argv[1]))
