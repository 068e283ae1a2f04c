"""A second device, `spare`, for machines without a GPU. It computes on the CPU.

Like a GPU, it has its own memory and random numbers, and its own thread for backward passes. It
refuses to mix its tensors with the CPU's, and to give them to NumPy. Its streams do nothing, so it
cannot show a race.

The variable SPARE_DEVICE turns it on: `gpu`, or `laptop` for one like Apple's, with no float64 and
no streams. A process cannot get rid of it again, so `make test-device` starts its own.
"""
