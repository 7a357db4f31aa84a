"""Who may read what the extender and the agents serve. docs/security.md has the design."""
