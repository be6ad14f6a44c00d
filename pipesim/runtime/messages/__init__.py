"""How values pass between devices, in one process or under MPI."""
