"""The agent's long-running jobs."""
