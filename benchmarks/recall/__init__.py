"""What `Relevance` recalls, and how fast. Run `python -m benchmarks.recall --help`."""
