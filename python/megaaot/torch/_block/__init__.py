"""A block: one module's forward and backward passes as graphs, among PyTorch's other work."""
