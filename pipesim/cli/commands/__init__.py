"""One command a module. Each imports what is heavy inside its function, for a quick start."""
