"""Plain `nn.Module`s. Constructor arguments such as `num_classes` are filled in from the data."""
