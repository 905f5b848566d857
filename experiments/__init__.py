"""Scripts built on the public API: the demo, data loaders, experiments and benchmarks."""
