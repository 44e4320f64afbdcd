"""The maths of degradations: blur kernels, shot noise and JPEG. None of it waits for a GPU."""
