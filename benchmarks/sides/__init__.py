"""Each framework's way of running a workload. Every side runs in a process of its own."""
