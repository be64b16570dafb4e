"""Running a `Plan`. See docs/pipelines.md."""
