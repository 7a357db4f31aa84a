"""The parts of the kubelet's gRPC APIs that the agent uses. `make protos` compiles them."""
