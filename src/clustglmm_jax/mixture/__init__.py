"""The public `Model` and `Fit`, and the steps between them."""
