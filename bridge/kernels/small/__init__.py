"""The forward pass of a small batch on Hopper, whose time goes to reading the weights."""
