"""HAMi's syntax and records."""
