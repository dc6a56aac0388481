# This overrides any --profile, whole keys at a time, so resources stay out of it.
keep-going: true        # a cell that crashes stops no other
rerun-incomplete: true
scheduler: greedy       # keeps the shuffled order, and leaves the shortest gap between runs
