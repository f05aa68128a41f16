"""The planner: the passes that turn a graph into stages."""
