"""What happens when Dynamo has no graph for a call, and how a graph is built and run."""
