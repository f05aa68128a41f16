"""Tools for users' own layers: YAML specs, the scaffold, generated source and sample inputs."""
