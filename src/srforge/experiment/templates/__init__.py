"""The templates of `init`, their made-up data, and the demo."""
