"""What a model computes, layer by layer, and where two runtimes part."""
