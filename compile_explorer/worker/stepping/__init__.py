"""What jobs are built from: steps, their pairing with eager, and checks of outputs and memory."""
