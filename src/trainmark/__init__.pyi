from trainmark.api import StudyResults as StudyResults
from trainmark.api import load as load
from trainmark.api import run as run
from trainmark.spec.errors import UserError as UserError
from trainmark.timing import timed as timed

__version__: str
