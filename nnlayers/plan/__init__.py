"""The planner: the passes that turn a graph into stages, and the executor that replays them."""
