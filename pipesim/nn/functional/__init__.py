"""MindSpore's functions on Tensors. `pipesim.nn.ops` gathers them."""
