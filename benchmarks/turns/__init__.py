"""What taking turns gives and costs on an NVIDIA GPU."""
