"""The pools of nodes that an autoscaler can grow."""
