"""MXFP4 weights: their order of bytes on each GPU, and how they are unpacked."""
