"""Who may read what the extender and the agents serve. contributing/internals.md has the design."""
