"""Having Dynamo compile one frame, and reading what it made."""
