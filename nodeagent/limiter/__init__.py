"""The C library that containers preload. docs/limits.md says what it does."""
