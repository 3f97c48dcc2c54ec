"""Time per turn of each interface, beside its peers. Run `python -m benchmarks.speed --help`."""
