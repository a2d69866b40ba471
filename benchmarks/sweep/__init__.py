"""Many real architectures under a plan, for docs/compatibility.md."""
