"""The idle timeout."""
