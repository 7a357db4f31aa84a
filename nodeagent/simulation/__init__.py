"""Nodes with no machine behind them, for the local cluster."""
