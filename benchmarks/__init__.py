"""Each figure beside its baseline from the same run. `make bench` runs them; docs/performance.md has the method."""
