"""Plain `nn.Module`s. Arguments named after a fact in `Data.info` are filled in from the data."""
