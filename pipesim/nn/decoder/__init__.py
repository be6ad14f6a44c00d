"""The transformer that a scenario's `model` describes, and the wrapper stack around it."""
