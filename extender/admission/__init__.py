"""The webhooks and their certificate."""
