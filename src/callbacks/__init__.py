"""Code that runs every so many steps. To write a callback, see docs/extending.md."""
