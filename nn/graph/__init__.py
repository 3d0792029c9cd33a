"""nngraph: modules wired into a directed acyclic graph."""
