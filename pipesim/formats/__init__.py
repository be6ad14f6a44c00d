"""One file format a module, its reader beside its writer."""
