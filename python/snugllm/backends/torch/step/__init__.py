"""A step's inputs on their way to the device, and the CUDA graphs that replay short steps."""
