"""The task, its data, and the reference trainer that every faster path must equal."""
