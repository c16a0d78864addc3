"""Python's own branches on mapped values, as `cond` statements. See docs/tracing.md."""
