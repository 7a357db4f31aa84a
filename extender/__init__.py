"""The scheduler extender and admission webhook."""
