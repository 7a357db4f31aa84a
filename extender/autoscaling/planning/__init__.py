"""Works out which placeholder pods should exist, for an autoscaler to see."""
