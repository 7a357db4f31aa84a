"""What each namespace has, may have and is guaranteed."""
