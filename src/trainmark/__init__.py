"""A reproducible training benchmark: every number carries evidence and an interval."""

import sys

from trainmark.moves import Finder

__version__ = "0.1.0"

sys.meta_path.insert(0, Finder())
