"""What the agent says to the kubelet, and learns from it."""
