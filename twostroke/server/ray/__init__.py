"""The same server on Ray Serve: a gateway that guards and routes, and replicas that hold the models."""
