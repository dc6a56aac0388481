"""timm's summary.csv, whose rows have fewer columns at epochs without an evaluation."""

import io

import pandas as pd

from trainmark.importers.delimited import read_delimited
from trainmark.importers.settings import Columns

START = r"epoch,train_loss,(eval_loss,eval_top1,eval_top5(,lr)?|lr)[\r\n]"
_WHOLE = "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr"


def read_timm(text: str, chosen: Columns) -> pd.DataFrame:
    lines = list(io.StringIO(text, newline=None))
    if "eval_top1" not in text and not any(map(_evaluates, lines)):
        return read_delimited(text, chosen)
    if lines[0].endswith(",lr\n"):
        lines = [_widened(line) for line in lines]
    table = read_delimited("".join(lines), chosen)
    table.attrs.update(layout="timm", assumed={"resumed": True}, counts_from=0)
    return table


def _evaluates(line: str) -> bool:
    """The header is that of the first epoch, so only a row may show that this is timm's."""
    try:
        _, _, _, top1, top5, _ = map(float, line.split(","))
    except ValueError:
        return False
    return 0 <= top1 <= top5 <= 100 and top5 > 1


def _widened(line: str) -> str:
    if line == "epoch,train_loss,lr\n":
        return f"{_WHOLE}\n"
    if line.count(",") == 2 and line.endswith("\n"):
        return ",,,,".join(line.rsplit(",", 1))
    return line
