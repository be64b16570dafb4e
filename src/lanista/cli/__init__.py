"""The `lanista` command."""
