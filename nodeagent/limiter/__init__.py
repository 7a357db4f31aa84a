"""The C library that containers preload. docs/concepts/limits.md says what it does."""
