"""`trainmark import`: others' training logs become records of a study."""
